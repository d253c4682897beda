"""`ax outputs` and `ax rerun`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path

import click

from ax_api.cli.resources import arguments
from ax_api.cli.resources.kinds import TASK
from ax_api.cli.resources.tables import phase
from ax_api.cli.session import Session, pass_session
from ax_api.cli.text import output_to, printable, report
from ax_api.proto import ax_pb2 as ax
from ax_api.resources.status import FAILED, FINISHED, condition
from substrate.errors import Error


@click.command()
@arguments.words_argument("[task] NAME...", [TASK])
@click.option(
    "-o",
    "--output",
    "folder",
    default=".",
    show_default=True,
    metavar="FOLDER",
    help="Where they go. For several Tasks, or with -l, each gets a folder there. - prints a tar archive.",
)
@arguments.selector_option
@pass_session
def outputs(session: Session, words: Sequence[str], folder: str, selectors: Sequence[str]) -> None:
    """Fetch the files that a finished Task kept of its `outputs`, without waking it.

    Each keeps its path from the Task's working directory, or else from /. Prints where each went.

    \b
    Examples:
      ax outputs report -o results
      ax outputs -l batch=7 -o results
    """
    _, names = arguments.split(words, [TASK], selecting=bool(selectors))
    if bool(names) == bool(selectors):
        raise click.UsageError("give either names or -l")
    if not folder or (folder == "-" and len(names) != 1):
        raise click.UsageError("-o takes a folder, or - with one name")
    if not (tasks := arguments.chosen_tasks(session, names, selectors, False)):
        raise click.ClickException("there is nothing to fetch")
    if folder == "-":
        with output_to(sys.stdout) as write:
            for message in session.extensions.ReadOutputs(_request(tasks[0])):
                write(message.data)
        return

    def fetch(task: ax.Task) -> list[str] | Error:
        try:
            return _fetch(session, task, Path(folder, "" if len(names) == 1 else task.metadata.name))
        except Error as error:
            return error

    failures = []
    for result in session.map(fetch, tasks):
        if isinstance(result, Error):
            failures.append(printable(str(result)))
        elif result:
            click.echo("\n".join(map(printable, result)))
    if failures:
        raise Error("\n".join(failures))


def _request(task: ax.Task) -> ax.ReadOutputsRequest:
    return ax.ReadOutputsRequest(atespace=task.metadata.atespace, name=task.metadata.name)


def _fetch(session: Session, task: ax.Task, folder: Path) -> list[str]:
    from substrate.client.archive import received  # Late, to start quickly.
    from substrate.client.extract import extract

    call = session.extensions.ReadOutputs(_request(task))
    try:
        with session.calls(), received((message.data for message in call), "its outputs") as archive:
            for name in extract(archive, folder.resolve()):
                report(f"Note: left out {printable(name)}, a special file or a link out of the copy.")
    finally:
        call.cancel()
    if missing := condition(task.status, "OutputsKept"):
        report(f'Note: task "{task.metadata.name}" did not keep {printable(missing.message)}.')
    return [str(folder / name) for name in task.status.outputs]


@click.command()
@arguments.words_argument("[task] NAME...", [TASK])
@click.option("--failed", is_flag=True, help="Only those that have failed.")
@arguments.selector_option
@arguments.all_option
@pass_session
def rerun(
    session: Session, words: Sequence[str], failed: bool, selectors: Sequence[str], everything: bool
) -> None:
    """Start finished Tasks again, on fresh files from their Workspaces as they are now.

    Each gets its whole deadline and all its retries again. Its log and the tokens that it has spent carry on,
    but its files and outputs are replaced.

    \b
    Examples:
      ax rerun task report
      ax rerun task -l batch=7 --failed
    """
    _, names = arguments.split(words, [TASK], selecting=bool(selectors) or everything)
    tasks = arguments.chosen_tasks(session, names, selectors, everything)
    if failed:
        chosen = [task for task in tasks if phase(task) == FAILED]
        if tasks and not chosen:
            report("Nothing was rerun, since no such Task has failed.")
    else:
        chosen = [task for task in tasks if names or phase(task) in FINISHED]
        if len(chosen) < len(tasks):
            report(f"Note: leaving the Tasks that have not finished ({len(tasks) - len(chosen)}).")

    def start(task: ax.Task) -> Error | None:
        try:
            session.extensions.RerunTask(
                ax.RerunTaskRequest(atespace=session.atespace, name=task.metadata.name)
            )
        except Error as error:
            return error
        return None

    failures = []
    for task, error in zip(chosen, session.map(start, chosen), strict=True):
        if error:
            failures.append(str(error))
        else:
            click.echo(f"{TASK.ref(task.metadata.name)} queued to run again")
    if failures:
        raise Error("\n".join(failures))
