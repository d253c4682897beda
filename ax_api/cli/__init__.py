"""The `ax` command."""

from __future__ import annotations

import gc
import os
import signal
import sys
from typing import NoReturn

import click

from ax_api.cli.root import ax
from ax_api.cli.text import report
from substrate.errors import Error


def main() -> NoReturn:
    # gRPC's core reads these once, on import. Its own log lines would land among the command's messages.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    # A quick command is mostly imports. Searching those for garbage, now and on exit, is a fifth of its time.
    gc.set_threshold(100_000)
    try:
        status = _run()
        sys.stdout.flush()
    except (KeyboardInterrupt, click.Abort):
        status = 128 + signal.SIGINT
    except BrokenPipeError:
        # Python flushes stdout again on exit, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 128 + signal.SIGPIPE
    gc.freeze()
    sys.exit(status)


def _run() -> int:
    try:
        status = ax.main(prog_name="ax", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return 1
    except click.UsageError as error:
        hint = f"\nSee '{error.ctx.command_path} --help'." if error.ctx else ""
        return _fail(error.format_message() + hint)
    except click.ClickException as error:
        return _fail(error.format_message())
    except Error as error:
        return _fail(str(error))
    except UnicodeEncodeError as error:
        return _fail(f"{error.object[:80]!r} is not valid {error.encoding} text")
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    return status if isinstance(status, int) else 0


def _fail(message: str) -> int:
    report(f"Error: {message}")
    return 1
