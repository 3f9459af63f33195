"""Open a report in the Chromium that is on PATH, with no network.

with open_page(tmp_path / "report.html") as page:  # a Playwright page
    assert "hot" in page.inner_text("h2")

Leaving the block fails the test if the page threw, logged an error, opened a dialog or asked for another file.
"""

import shutil
from contextlib import closing, contextmanager
from pathlib import Path

from playwright.sync_api import sync_playwright

_NAMES = "chromium", "chromium-browser", "google-chrome"


@contextmanager
def open_page(path, *, width=1200, height=900, **options):
    """`options` go to Playwright's `new_page`, such as color_scheme="dark"."""
    chromium = next(filter(None, map(shutil.which, _NAMES)), None)
    assert chromium, f"none of {_NAMES} is on PATH"
    url, errors = Path(path).resolve().as_uri(), []
    with sync_playwright() as playwright, closing(playwright.chromium.launch(executable_path=chromium)) as browser:
        page = browser.new_page(viewport={"width": width, "height": height}, offline=True, **options)
        page.on("pageerror", lambda error: errors.append(f"threw {error}"))
        page.on("console", lambda message: message.type == "error" and errors.append(f"logged {message.text}"))
        page.on("request", lambda request: request.url != url and errors.append(f"asked for {request.url}"))
        page.on("dialog", lambda dialog: (errors.append(f"opened a dialog: {dialog.message}"), dialog.dismiss()))
        page.goto(url)
        yield page
    assert not errors
