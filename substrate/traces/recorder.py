"""`Traces`: what the rest of the server calls to add a line. No call waits, or does I/O."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

from scheduler import Actor, Event
from substrate.model import actor_status, specs
from substrate.proto.control_pb2 import ActorSpec
from substrate.traces.buffer import LineBuffer
from substrate.traces.lines import Fields, Line, encode
from substrate.traces.segments import TraceId

# The AX controller sets these on a Task's actor. The uid is the same for all of the Task's attempts.
ROLE_LABEL, UID_LABEL = "ax.io/role", "ax.io/uid"
MAX_COMMAND_CHARACTERS = 16_384
_UNTRACED_EVENTS = ("frozen", "usage")


def trace_of(actor: Actor) -> TraceId | None:
    """The actor's trace. None if it is not a Task's, and has not asked for one."""
    if actor.labels.get(ROLE_LABEL) == "task":
        return TraceId(actor.atespace, actor.name, actor.labels.get(UID_LABEL) or actor.id)
    if actor.kind != specs.PYTHON and ROLE_LABEL not in actor.labels and _asks_for_trace(actor.spec):
        return TraceId(actor.atespace, actor.name, actor.id)
    return None


@functools.lru_cache(maxsize=256)
def _asks_for_trace(stored: bytes) -> bool:
    spec = ActorSpec.FromString(stored)
    return spec.trace or spec.access.record


class Traces:
    def __init__(self, writer: LineBuffer) -> None:
        self.writer = writer

    def add(self, actor: Actor, kind: str, /, **fields: Any) -> None:
        """Add a line to the actor's trace, if it has one. The fields are JSON values."""
        if trace := trace_of(actor):
            self.writer.add(trace, Line(time.time(), kind, encode(fields)))

    def add_to_task(
        self, atespace: str, name: str, uid: str, kind: str, /, *, ended: bool | None = None, **fields: Any
    ) -> None:
        """Add a line to a Task's trace. `ended` says whether those who follow it may stop."""
        self.writer.add(TraceId(atespace, name, uid), Line(time.time(), kind, encode(fields), ends=ended))

    def add_later(self, actor: Actor, kind: str, fields: Callable[[], Fields], bulk: int) -> None:
        """Add a line whose fields are costly to compute. `bulk` is how many bytes the function holds."""
        if trace := trace_of(actor):
            self.writer.add(trace, Line(time.time(), kind, fields, bulk))

    def command_started(self, actor: Actor, id: str, command: Sequence[str], cwd: str) -> None:
        """The command's environment is left out, since it may hold secrets."""
        if trace_of(actor):
            self.add(actor, "command", event="started", id=id, cwd=cwd, **_shortened(command))

    def on_event(self, event: Event) -> None:
        actor = event.actor
        if event.kind in _UNTRACED_EVENTS or not (trace := trace_of(actor)):
            return
        fields: Fields = {"event": event.kind, "detail": event.detail, "tier": event.tier}
        fields = {name: value for name, value in fields.items() if value}
        if event.seconds:
            fields["seconds"] = round(event.seconds, 6)
        if event.kind in ("created", "rebooted"):
            spec = ActorSpec.FromString(actor.spec)
            fields |= {"actor_id": actor.id, "image": spec.image, **_shortened(spec.command)}
        elif event.kind == "exited":
            fields["exit_code"] = actor_status.exit_code(actor)
        ends = True if event.kind == "deleted" else None
        self.writer.add(trace, Line(time.time(), "lifecycle", encode(fields), ends=ends))

    def position(self, actor: Actor) -> Line:
        """Where the actor's trace stands now, for `forked`. Only the leader can tell."""
        position = Line(time.time(), "")
        if trace := trace_of(actor):
            self.writer.add(trace, position)
        return position

    def forked(self, parent: Actor, position: Line, children: Sequence[Actor]) -> None:
        if not (trace := trace_of(parent)):
            return
        names, snapshot = [child.name for child in children], children[0].snapshot
        self.add_later(parent, "fork", lambda: {"children": names, "at_seq": position.seq}, 0)

        def branch_point() -> Fields:
            source = {"parent": parent.name, "parent_id": trace.owner}
            return source | {"parent_seq": position.seq, "snapshot": snapshot}

        for child in children:
            self.add_later(child, "fork", branch_point, 0)


def _shortened(command: Sequence[str]) -> Fields:
    words, left = [], MAX_COMMAND_CHARACTERS
    for word in command:
        words.append(word[:left])
        if (left := left - len(word) - 1) < 0 and words != list(command):
            return {"command": words, "truncated": True}
    return {"command": words}
