"""`ax trace`."""

from __future__ import annotations

import json
import re
import sys
import time
from collections.abc import Iterator, Sequence

import click

from ax_api.cli.resources import arguments
from ax_api.cli.resources.kinds import ACTOR, TASK
from ax_api.cli.session import Session, pass_session
from ax_api.cli.text import json_for_terminal
from ax_api.resources import status
from substrate.client.traces import Lines
from substrate.proto import control_pb2 as pb

POLL_SECONDS, ACCEPT_POLLS = 0.1, 100
_START = re.compile(rb'\{"seq":(\d+),"time":"[^"]*","kind":"([^"]*)"')


@click.command()
@arguments.words_argument("[task|actor] NAME", (TASK, ACTOR))
@click.option("-f", "--follow", is_flag=True, help="Also print new lines, until it has finished.")
@click.option("--kind", "kinds", multiple=True, metavar="KIND", help="Only such lines, such as model-call.")
@click.option("--after", type=click.IntRange(0, 2**62), default=0, metavar="SEQ", help="Only later lines.")
@click.option("-p", "--previous", count=True, help="The one that had the name before. Repeat to go further.")
@click.option("-o", "--output", type=click.Choice(["json", "otlp"]), default="json", help="Lines or spans.")
@click.option("--otlp", "collector", metavar="URL", help="Send spans to this OTLP/HTTP collector.")
@pass_session
def trace(
    session: Session,
    words: Sequence[str],
    follow: bool,
    kinds: Sequence[str],
    after: int,
    previous: int,
    output: str,
    collector: str | None,
) -> None:
    """Print what a Task did, as JSON lines: its lifecycle, commands, connections, approvals and model calls.

    It never wakes the Task, and works after the Task has ended or been deleted.

    \b
    Examples:
      ax trace hello -f
      ax trace hello --kind model-call > calls.jsonl
      ax trace hello --otlp http://localhost:4318
    """
    _, names = arguments.split(words, (TASK, ACTOR))
    if len(names) != 1:
        raise click.UsageError("name one Task or actor")
    otlp = output == "otlp" or collector is not None
    if otlp and kinds:
        raise click.UsageError("--kind is for JSON lines, not for spans")
    ref = pb.Ref(atespace=session.atespace, name=names[0])
    request = pb.TraceRequest(actor=ref, follow=follow, after=after, previous=previous, otlp=otlp)
    _await_first_line(session, ref)
    if collector is not None:
        from ax_api.cli.tasks.otlp import export  # Late, to start quickly.

        click.echo(f"{export(collector, _lines(session, request))} spans sent.")
        return
    on_terminal, wanted = sys.stdout.isatty(), {kind.encode() for kind in kinds}
    for line in _lines(session, request):
        if not wanted or ((start := _START.match(line)) and start[2] in wanted):
            sys.stdout.buffer.write(
                (json_for_terminal(line.decode()).encode() if on_terminal else line) + b"\n"
            )
            if follow:
                sys.stdout.buffer.flush()


def _await_first_line(session: Session, ref: pb.Ref) -> None:
    """A Task that has only just been applied has no trace yet, and its name may still lead to an old one."""
    for _ in range(ACCEPT_POLLS):
        task = TASK.find(session, ref.atespace, ref.name)
        if not task or status.reason(task.status) != "Accepted":
            return
        time.sleep(POLL_SECONDS)


def _lines(session: Session, request: pb.TraceRequest) -> Iterator[bytes]:
    while True:
        lines, last = Lines(), b""
        with session.calls():
            for chunk in session.control.ReadTrace(request):
                for last in lines.feed(chunk.data):
                    yield last
        if not request.follow or request.previous or request.otlp:
            return
        # A Task that has just been rerun is unfinished before its trace says so.
        task = TASK.find(session, request.actor.atespace, request.actor.name)
        if not task or task.status.phase != status.PENDING or status.reason(task.status) == "Accepted":
            return
        request.after = json.loads(last)["seq"] if last else request.after
        time.sleep(POLL_SECONDS)
