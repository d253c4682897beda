"""`ax logs`."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from queue import SimpleQueue

import click

from ax_api.cli.resources import arguments
from ax_api.cli.resources.kinds import ACTOR, TASK
from ax_api.cli.resources.tables import phase
from ax_api.cli.sandbox.target import Target
from ax_api.cli.session import Session, pass_session
from ax_api.cli.tasks import status
from ax_api.cli.text import output_to, report
from substrate.errors import Error, NotFound
from substrate.proto import control_pb2 as pb

MOST_FOLLOWED = 200
LONGEST_LINE = 1 << 20


@click.command()
@arguments.words_argument("[task|actor] NAME", (TASK, ACTOR))
@click.option("-f", "--follow", is_flag=True, help="Keep printing until it has ended, through its retries.")
@click.option("--tail", type=click.IntRange(0, 2**32 - 1), metavar="N", help="Only the last N lines so far.")
@arguments.selector_option
@pass_session
def logs(
    session: Session, words: Sequence[str], follow: bool, tail: int | None, selectors: Sequence[str]
) -> None:
    """Print what a Task's or actor's command wrote, without waking it.

    A terminal gets no control codes; a pipe gets the exact bytes. With -l, each line starts with its name.

    \b
    Examples:
      ax logs hello
      ax logs -f actor c1
      ax logs -l batch=7 --tail 5
    """
    if not selectors:
        with output_to(sys.stdout) as write:
            for data in _read(session, Target.find(session, words), follow, tail):
                write(data)
        return
    kind, names = arguments.split(words, (TASK, ACTOR), selecting=True)
    if kind is ACTOR:
        names = arguments.chosen_names(session, ACTOR, names, selectors, False)
        targets = [Target(pb.Ref(atespace=session.atespace, name=name), None) for name in names]
    else:
        tasks = arguments.chosen_tasks(session, names, selectors, False)
        targets = [Target(pb.Ref(atespace=session.atespace, name=one.metadata.name), one) for one in tasks]
    if follow and len(targets) > MOST_FOLLOWED:
        raise click.UsageError(f"{len(targets)} match, and -f follows at most {MOST_FOLLOWED}")
    with output_to(sys.stdout) as write:
        if failures := list(filter(None, _print_all(session, targets, follow, tail, write))):
            raise Error("\n".join(failures))


def _print_all(
    session: Session,
    targets: Sequence[Target],
    follow: bool,
    tail: int | None,
    write: Callable[[bytes], None],
) -> Iterator[str]:
    """Print each log: in turn, or with `follow` as the lines come. Yields why each could not be read."""
    writing, results = threading.Lock(), SimpleQueue[str | OSError]()

    def show(target: Target) -> None:
        name, result = target.actor.name, ""
        try:
            if target.task and not (follow or target.task.status.actor):
                report(f"Note: there is no log, since {status.summary(target.task)}.")
            else:
                for lines in with_prefix(f"[{name}] ".encode(), _read(session, target, follow, tail)):
                    with writing:
                        write(lines)
        except Error as error:
            result = f"{name}: {error}"
        except OSError as error:
            results.put(error)
        finally:
            results.put(result)

    for target in targets:
        if follow:
            threading.Thread(target=show, args=(target,), daemon=True).start()
        else:
            show(target)
    for _ in targets:
        if isinstance(result := results.get(), OSError):
            raise result
        yield result


def with_prefix(prefix: bytes, chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Whole lines, each with the prefix, so that those of several logs can be mixed."""
    rest = b""
    for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        if len(rest) > LONGEST_LINE:
            lines, rest = [*lines, rest], b""
        yield b"".join(prefix + line + b"\n" for line in lines)
    if rest:
        yield prefix + rest + b"\n"


def _read(session: Session, target: Target, follow: bool, tail: int | None) -> Iterator[bytes]:
    """The log. A followed Task's goes on through its retries."""
    name, request = target.actor.name, pb.LogsRequest(actor=target.actor, follow=follow, tail=tail)
    if follow and target.task:
        started = (task for task in status.states(session, name) if phase(task) != "Pending")
        target = target._replace(task=next(started))
    target.require_sandbox()
    while True:
        attempts = target.task.status.attempts if target.task else 0
        request.follow = follow and not (target.task and phase(target.task) == "Failed")
        with session.calls():
            for chunk in session.control.ReadLogs(request):
                request.offset = chunk.end
                yield chunk.data
        if not (request.follow and target.task and target.task.spec.retries):
            return
        if request.offset:
            request.ClearField("tail")
        try:
            task = next(
                task
                for task in status.states(session, name)
                if task.status.attempts > attempts or phase(task) in ("Completed", "Failed", "Terminating")
            )
        except NotFound:
            return
        if task.status.attempts <= attempts:
            return
        target = target._replace(task=task)
