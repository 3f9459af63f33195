"""The HTML report, in Chromium."""

from dataclasses import replace
from random import Random

import numpy as np

from kinesis_vcr.analysis.hotspots.analyze import HotspotOptions, find_hotspots
from kinesis_vcr.analysis.hotspots.html_report import render_html_report
from kinesis_vcr.archive.selection import select
from kinesis_vcr.model.window import ALL_TIME
from tests.hotspots.model import make_background_traffic, make_second, record_stream, run_hotspots, sort_by_arrival
from tests.support.archives import T0
from tests.support.browser import open_page

AWKWARD = ["</script><img src=x onerror=alert(1)>", "<!--<script>", "\x1b[2J\x1b]0;x\x07", "{{ 7 * 7 }}", "a\u202eb"]
HOT_COLUMNS = """canvas => {
  const pixels = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data, columns = new Set();
  for (let at = 0; at < pixels.length; at += 4)
    if (pixels[at] > 190 && pixels[at + 2] < 80) columns.add((at / 4) % canvas.width);
  return [...columns];
}"""


def find_hot_columns(canvas):
    canvas.scroll_into_view_if_needed()
    canvas.page.wait_for_function(f"canvas => ({HOT_COLUMNS})(canvas).length", arg=canvas.element_handle())
    return canvas.evaluate(HOT_COLUMNS)


def test_one_second_of_half_a_day_shows_and_awkward_keys_stay_text(tmp_path):
    burst = make_second(AWKWARD[:1] * 900 + AWKWARD[1:] * 20, 20_000)
    calm = [("steady", b"x", T0 + second * 1000) for second in range(0, 43_200, 30)]
    recording = record_stream(tmp_path / "archive", sort_by_arrival(burst + calm))

    output = run_hotspots(recording, "--out", tmp_path / "report.html", "--what-if", 2).stdout

    assert ("\x1b" in output, "\u202e" in output, r"\x1b[2J" in output) == (False, False, True)
    with open_page(tmp_path / "report.html") as page:
        assert page.locator("main section").first.get_attribute("id") == "verdict"
        assert AWKWARD[0] in page.inner_text("#verdict")
        assert find_hot_columns(page.locator("#heat canvas"))

        chart = page.locator(".shard canvas").first
        thin, box = find_hot_columns(chart), chart.bounding_box()
        x, y = box["x"] + thin[0], box["y"] + 60
        page.mouse.move(x, y)
        assert "980 records/s, 98% of the limit" in page.inner_text("#tooltip")
        page.mouse.move(x - 6, y)
        page.mouse.down()
        page.mouse.move(x + 6, y)
        page.mouse.up()
        assert len(find_hot_columns(chart)) > len(thin)
        page.click("text=Reset zoom")
        assert find_hot_columns(chart) == thin

        keys = page.locator(".bars[data-measure=records] code")
        assert keys.all_inner_texts()[:2] == ["steady", AWKWARD[0]]
        page.check(".shard input")
        assert set(keys.all_inner_texts()) == {*AWKWARD[:2], r"\u{1b}[2J\u{1b}]0;x\u{7}", AWKWARD[3], r"a\u{202e}b"}


def test_a_report_with_no_records_opens(tmp_path):
    recording = record_stream(tmp_path / "archive", make_background_traffic(1, 5, start=T0 + 86_400_000))

    run_hotspots(recording, "--out", tmp_path / "report.html")

    with open_page(tmp_path / "report.html") as page:
        assert page.inner_text("#verdict h2") == "No records were found."


def test_a_day_of_a_hundred_full_shards_is_under_3_mb(tmp_path):
    random = Random(0)
    keys = [f"{random.getrandbits(256):064x}" for _ in range(4000)]
    records = [(key, b"", T0 + at) for at in (-43_200_000, 43_199_000) for key in keys[:800]]
    archive = record_stream(tmp_path, records, shards=100).archive
    result = find_hotspots(select(archive, ALL_TIME), HotspotOptions(top=0))
    (hot,) = find_hotspots(
        select(record_stream(tmp_path / "hot", make_second(keys, 0)).archive, ALL_TIME), HotspotOptions()
    ).shards
    # Writing a full day would take hours, so each shard is given the longest curves and advice that it could have.
    full = np.ones(result.axis.point_count, np.uint32)
    load = replace(hot.load, record_curve=full * 1000, byte_curve=full * 2**20)
    result = replace(result, shards=[replace(hot, info=shard.info, load=load) for shard in result.shards])

    assert (len(result.shown_shards), result.axis.step_seconds) == (100, 60)
    assert len(render_html_report(result).encode()) < 3_000_000
