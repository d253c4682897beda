"""The actor behind a name, and whether its Task lets a command in."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ax_api.cli.resources import arguments
from ax_api.cli.resources.kinds import ACTOR, GATEWAY, TASK
from ax_api.cli.resources.tables import phase
from ax_api.cli.session import Session
from ax_api.cli.tasks.status import summary
from ax_api.proto import ax_pb2 as ax
from substrate.errors import PermissionDenied, StartFailed
from substrate.proto import control_pb2 as pb


class Target(NamedTuple):
    actor: pb.Ref
    task: ax.Task | None

    @classmethod
    def find(cls, session: Session, words: Sequence[str]) -> Target:
        kind, found = arguments.one_task_or_actor(session, words)
        ref = pb.Ref(atespace=session.atespace, name=kind.metadata(found).name, keep_suspended=kind is TASK)
        return cls(ref, found if kind is TASK else None)

    def require_debug(self, action: str) -> None:
        if self.task and not self.task.spec.debug:
            raise PermissionDenied(f'{action} needs `debug: true` in the spec of task "{self.actor.name}"')

    def require_ports(self, session: Session, ports: Sequence[int]) -> list[int]:
        """Return the ports that it declares. Any other port of a Task needs `debug`."""
        if not self.task:
            port = ACTOR.get(session, self.actor.atespace, self.actor.name).spec.port
            return [port] if port else []
        name = self.task.spec.gateway.name
        listeners = GATEWAY.get(session, self.actor.atespace, name).spec.listeners if name else []
        declared = list(dict.fromkeys(listener.port for listener in listeners))
        for port in ports:
            if port not in declared:
                self.require_debug(f"port {port}, which is not a listener of its Gateway,")
        return declared

    def require_sandbox(self) -> None:
        if self.task and not self.task.status.actor:
            raise StartFailed(f"there is no sandbox, since {summary(self.task)}")

    def require_awake(self) -> None:
        """Refuse an explicitly suspended actor, since reaching into it would resume it."""
        if self.task and phase(self.task) == "Suspended":
            raise StartFailed(
                f'task "{self.actor.name}" is Suspended; wake it with `ax resume {self.actor.name}`'
            )
        if self.task and phase(self.task) in ("Pending", "Terminating"):
            raise StartFailed(summary(self.task))
        self.require_sandbox()
