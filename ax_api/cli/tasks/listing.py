"""What `ax get tasks` adds to a plain list: the tree of parents and children, and following changes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from ax_api.proto import ax_pb2 as ax

PHASES = ("Pending", "Running", "Suspended", "Completed", "Failed", "Terminating")
# The widths that columns get when rows are still to come.
ROOM = {"NAME": 16, "PHASE": 11, "ACTOR": 16, "WORKER-IP": 15, "REASON": 21}

Ref = tuple[str, str]


def as_tree(tasks: Sequence[ax.Task]) -> list[tuple[str, ax.Task]]:
    """Each Task with the lines that lead to it, and its children below it. Others keep their order."""
    listed = {_ref(task) for task in tasks}
    children: defaultdict[Ref | None, list[ax.Task]] = defaultdict(list)
    for task in tasks:
        parent = task.metadata.atespace, task.status.parent
        children[parent if parent in listed else None].append(task)
    rows = []
    pending = [("", "", task) for task in reversed(children.pop(None, []))]
    while pending:
        branch, indent, task = pending.pop()
        rows.append((branch, task))
        for position, child in enumerate(reversed(children.pop(_ref(task), []))):
            pending.append(
                (indent + ("├─" if position else "└─"), indent + ("│ " if position else "  "), child)
            )
    # A name can be used again, so Tasks may seem to descend from each other.
    return rows + [("", task) for left in children.values() for task in left]


def follow(
    changes: Iterator[ax.WatchTaskResponse], is_wanted: Callable[[ax.Task], bool]
) -> Iterator[tuple[bool, list[ax.Task]]]:
    """The wanted Tasks that exist, then each that changes, with whether it is the first list.

    One that is no longer wanted comes once more. One that is deleted comes with the phase Deleted.
    """
    shown: dict[Ref, ax.Task] = {}
    for change in changes:
        task, ref = change.task, _ref(change.task)
        was_shown = shown.pop(ref, None)
        if change.action == "SYNCED":
            yield True, [shown[each] for each in sorted(shown)]
        elif change.action == "DELETED":
            if was_shown:
                was_shown.status.phase = "Deleted"
                yield False, [was_shown]
        else:
            if is_wanted(task):
                shown[ref] = task
            if change.action != "INITIAL" and (was_shown or ref in shown):
                yield False, [task]


def _ref(task: ax.Task) -> Ref:
    return task.metadata.atespace, task.metadata.name
