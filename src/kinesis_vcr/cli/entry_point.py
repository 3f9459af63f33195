"""What surrounds every command: its environment, the validation of its arguments, and its exit status."""

import atexit
import errno
import gc
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

import click

from kinesis_vcr.cli.signals import get_exit_status
from kinesis_vcr.runtime.errors import UsageError, VcrError
from kinesis_vcr.runtime.retry import stop_background_retries
lazy from kinesis_vcr.cli.render.output import escape_lines

EXIT_PROBLEM_FOUND = 3
_DISK_FULL_ERRORS = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}


def run_command(command: click.Command, name: str, arguments: Sequence[str] | None = None) -> None:
    """Run `command` as the program `name`, and exit with the status that it returns or that its error implies."""
    _prepare_environment()
    try:
        _check_encoding(sys.argv[1:] if arguments is None else arguments)
        exit_status = command.main(arguments, name, standalone_mode=False)
        if sys.stdout:
            sys.stdout.flush()
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except click.Abort:
        sys.exit(get_exit_status(signal.SIGINT))
    except VcrError as error:
        _exit_with_error(error)
    except OSError as error:
        if error.errno not in _DISK_FULL_ERRORS:
            raise
        _discard_stdout()
        _exit_with_error(VcrError(f"Cannot write {error.filename or 'the output'}: {os.strerror(error.errno)}."))
    finally:
        stop_background_retries()
    sys.exit(exit_status)


def _prepare_environment() -> None:
    # The Java tool's name for the secret key. It is set in the environment so that child processes get it too.
    if os.environ.get("AWS_SECRET_KEY") and not os.environ.get("AWS_SECRET_ACCESS_KEY"):
        os.environ["AWS_SECRET_ACCESS_KEY"] = os.environ["AWS_SECRET_KEY"]
    # NumPy would start a spinning thread per core for linear algebra, which no command uses.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Collecting the AWS libraries' objects at exit would take a third of a short command's time.
    atexit.register(gc.freeze)


def _check_encoding(arguments: Sequence[str]) -> None:
    """Reject an argument that is not UTF-8, which no key, stream name or Arrow string can hold."""
    for argument in arguments:
        try:
            argument.encode()
        except UnicodeEncodeError:
            raise UsageError(f"The argument {os.fsencode(argument)!r} is not valid UTF-8.") from None


def _discard_stdout() -> None:
    """Redirect stdout to /dev/null, since Python would otherwise try to flush its buffer again at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _exit_with_error(error: VcrError) -> NoReturn:
    click.echo(escape_lines(f"Error: {error}"), err=True)
    sys.exit(error.exit_status)
