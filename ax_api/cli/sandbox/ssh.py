"""`ax ssh`."""

from __future__ import annotations

import os
import queue
import signal
import sys
import termios
import threading
import tty
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

import click

from ax_api.cli.resources.arguments import words_argument
from ax_api.cli.resources.kinds import ACTOR, TASK, find_kind
from ax_api.cli.sandbox.target import Target
from ax_api.cli.session import Session, pass_session
from ax_api.cli.text import output_to
from substrate.errors import ConnectionLost
from substrate.proto import control_pb2 as pb

STDIN = 0
READ_SIZE = 1 << 16
READS_IN_FLIGHT = 16
_LOGIN = ["sh", "-c", "command -v bash >/dev/null && exec bash; exec sh"]
_REMOTE = f"{__name__}.command"


def split_command(args: Sequence[str], options_with_value: set[str]) -> tuple[list[str], list[str]]:
    """Our arguments and the remote command, which starts after `--` or at the first word past the name."""
    words: list[str] = []
    is_value = False
    for index, arg in enumerate(args):
        if is_value:
            is_value = False
        elif arg == "--":
            return list(args[:index]), list(args[index + 1 :])
        elif arg.startswith("-"):
            is_value = arg in options_with_value
        elif words[1:] or (words and find_kind(words[0]) not in (TASK, ACTOR)):
            return list(args[:index]), list(args[index:])
        else:
            words.append(arg)
    return list(args), []


class _SshCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = [one for one in self.params if isinstance(one, click.Option) and not one.is_flag]
        ours, ctx.meta[_REMOTE] = split_command(args, {name for one in options for name in one.opts})
        return super().parse_args(ctx, ours)


@click.command(cls=_SshCommand)
@words_argument("[task|actor] NAME [--] [COMMAND]...", (TASK, ACTOR))
@click.option("-t", "--tty", "force_terminal", is_flag=True, help="Give the command a terminal.")
@pass_session
def ssh(session: Session, words: Sequence[str], force_terminal: bool) -> None:
    """Run a command in a sandbox, or open a shell there. A Task needs `debug: true`.

    The command gets stdin and its exact arguments, with no shell between, and `ax` exits with its status.

    \b
    Examples:
      ax ssh hello
      ax ssh hello -- ls -l /workspace
      ax ssh hello -- sh -c 'wc -l > lines.txt' < data.csv
    """
    context = click.get_current_context()
    command = context.meta[_REMOTE]
    target = Target.find(session, words)
    target.require_debug("ax ssh")
    target.require_awake()
    on_terminal = force_terminal or (not command and os.isatty(STDIN))
    start = pb.StartProcessRequest(
        actor=target.actor, command=command or (_LOGIN if on_terminal else ["sh"]), stdin=True
    )
    if on_terminal:
        start.terminal.CopyFrom(_terminal_size())
        start.env["TERM"] = os.environ.get("TERM", "xterm")
    context.exit(_run(session, start))


def _run(session: Session, start: pb.StartProcessRequest) -> int:
    on_terminal, inputs = start.HasField("terminal"), _Inputs()
    with ExitStack() as stack:
        if on_terminal and os.isatty(STDIN):
            stack.enter_context(_raw_terminal(inputs))
        stdout = stack.enter_context(output_to(sys.stdout, exact=on_terminal))
        stderr = stack.enter_context(output_to(sys.stderr, exact=on_terminal))
        call = session.control.Exec(inputs.messages(start))
        stack.callback(call.cancel)
        threading.Thread(target=inputs.forward_stdin, daemon=True).start()
        for output in call:
            if output.HasField("exit"):
                return output.exit.code
            if output.notice:
                stderr(f"\r\nax: {output.notice}\r\n".encode())
            stdout(output.stdout)
            stderr(output.stderr)
    raise ConnectionLost("the connection ended before the command did")


class _Inputs:
    """Merges stdin, read no faster than it is sent, with changes of the terminal's size."""

    def __init__(self) -> None:
        # Unlike Queue, this one may be used from a signal handler.
        self._queue: queue.SimpleQueue[pb.ProcessInput] = queue.SimpleQueue()
        self._room = threading.Semaphore(READS_IN_FLIGHT)

    def messages(self, start: pb.StartProcessRequest) -> Iterator[pb.ExecInput]:
        yield pb.ExecInput(start=start)
        while True:
            message = self._queue.get()
            yield pb.ExecInput(send=message)
            if message.stdin:
                self._room.release()

    def forward_stdin(self) -> None:
        with suppress(OSError):  # A closed stdin, or a terminal that has gone, is the end of input.
            while sys.stdin and self._room.acquire() and (data := os.read(STDIN, READ_SIZE)):
                self._queue.put(pb.ProcessInput(stdin=data))
        self._queue.put(pb.ProcessInput(close_stdin=True))

    def resize(self) -> None:
        self._queue.put(pb.ProcessInput(resize=_terminal_size()))


def _terminal_size() -> pb.TerminalSize:
    rows, columns = termios.tcgetwinsize(STDIN) if os.isatty(STDIN) else (0, 0)
    return pb.TerminalSize(rows=rows or 24, columns=columns or 80)


@contextmanager
def _raw_terminal(inputs: _Inputs) -> Iterator[None]:
    """Put the terminal in raw mode, so that every key, Ctrl-C included, goes to the sandbox."""
    settings = termios.tcgetattr(STDIN)
    signal.signal(signal.SIGWINCH, lambda *_: inputs.resize())
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # So that the settings come back.
    try:
        tty.setraw(STDIN, termios.TCSANOW)
        yield
    finally:
        with suppress(termios.error):
            termios.tcsetattr(STDIN, termios.TCSADRAIN, settings)
