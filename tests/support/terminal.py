"""Run a command on a pseudo-terminal, and answer its prompts."""

import os
import subprocess
from contextlib import suppress

from tests.support.commands import find_executable


def run_on_terminal(command, *arguments, answers):
    """Return the exit status and the terminal's output. Each time a key of `answers` appears, its value is typed."""
    controller, terminal = os.openpty()
    output, answer_counts = b"", dict.fromkeys(answers, 0)
    # setsid makes the terminal the controlling one, which /dev/tty opens.
    command_line = ["setsid", "--ctty", "--wait", find_executable(command), *map(str, arguments)]
    with subprocess.Popen(command_line, stdin=terminal, stdout=terminal, stderr=terminal) as process:
        os.close(terminal)
        try:
            with suppress(OSError):  # Linux reports the end of the output as EIO
                while chunk := os.read(controller, 65536):
                    output += chunk
                    for prompt, answer in answers.items():
                        if output.count(prompt.encode()) > answer_counts[prompt]:
                            answer_counts[prompt] += 1
                            os.write(controller, answer.encode())
        finally:
            os.close(controller)
    return process.returncode, output.decode(errors="replace")
