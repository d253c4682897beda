"""A token that is revoked, and an egress rule that is withdrawn, during one fault. Both must hold."""

from __future__ import annotations

import select
import threading
from contextlib import ExitStack, closing, suppress
from http import HTTPStatus
from typing import Self

import substrate
from bench.chaos.history import Violation
from bench.chaos.lines import Line, destination, new_word, send_request
from bench.chaos.rig import BaseRig, Router
from bench.chaos.subject import PATIENCE_SECONDS, retry
from substrate.client.blocking import Actor
from substrate.proto import control_pb2 as pb

# The requests are for an actor that does not exist, which only a valid token gets to know.
ACCEPTED, REFUSED = HTTPStatus.NOT_FOUND, HTTPStatus.UNAUTHORIZED


class Edits:
    """`with` shows that the token and the rule work. Only an `actor` with a network has rules."""

    def __init__(self, rig: BaseRig, routers: list[Router], actor: Actor | None) -> None:
        self._rig, self._routers = rig, routers
        self._actor = actor and rig.client.get(actor.name)  # Its own handle, which no history follows.
        self._token = pb.Ref(atespace=rig.client.atespace, name=new_word())
        self.have_returned = threading.Event()

    def __enter__(self) -> Self:
        token = pb.Token(atespace=self._token.atespace, name=self._token.name)
        self._secret = self._rig.call("CreateToken", token).secret
        self._await_status(self._routers, ACCEPTED)
        with ExitStack() as cleanup:
            if actor := self._actor:
                self._outside = cleanup.enter_context(destination(self._rig))
                actor.set_egress([self._outside.rule])
                router, admin = self._routers[0], self._rig.client.endpoint.token
                inbound = retry(lambda: Line.through(router, actor.name, admin), f"{actor.name} is reached")
                assert inbound
                with closing(inbound):
                    self._held = self._outside.called_by(inbound, router.process)
                cleanup.callback(self._held.close)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        with self._cleanup:
            if self._actor and not failure:
                self._try_rule(self._actor)
                if self._held.echoes():
                    raise Violation("a connection outlived the rule that allowed it")

    def make(self) -> None:
        self._revoke()
        self._withdraw()

    def make_and_try(self) -> None:
        """Each is tried as soon as it has returned."""
        self._revoke()
        self.try_token()
        self._withdraw()
        self.have_returned.set()
        if self._actor:
            with suppress(substrate.Error):
                self._try_rule(self._actor)

    def try_token(self, patience: float = 1) -> None:
        for router in self._routers:
            if self._status(router, patience) == ACCEPTED:
                raise Violation(f"{router.name} accepted a token after its revocation had returned")

    def require_in_force(self, routers: list[Router]) -> None:
        """Once the cluster is whole again."""
        self._routers = routers
        self.try_token(PATIENCE_SECONDS)
        self._await_status(routers, REFUSED)

    def _revoke(self) -> None:
        def revoke() -> bool:
            with suppress(substrate.NotFound):  # The last try's answer was lost.
                self._rig.call("RevokeToken", self._token)
            return True

        retry(revoke, "the token is revoked")

    def _withdraw(self) -> None:
        if actor := self._actor:  # The name must still resolve.
            retry(lambda: actor.set_egress([f"{self._outside.host}:1"]), "the rule is withdrawn")

    def _try_rule(self, actor: Actor) -> None:
        """By a command, which needs no proxy's router."""
        script = f"exec 3<>/dev/tcp/{self._outside.host}/{self._outside.port} && read -t 2 <&3"
        retry(lambda: actor.exec(["bash", "-c", script], timeout=PATIENCE_SECONDS), "a command runs")
        if select.select([self._outside.listener], [], [], 0)[0]:
            raise Violation("an actor connected by a rule after its withdrawal had returned")

    def _await_status(self, routers: list[Router], status: int) -> None:
        def all_answer() -> bool:
            return all(self._status(router, PATIENCE_SECONDS) == status for router in routers)

        retry(all_answer, f"every router answers the token with {status}")

    def _status(self, router: Router, patience: float) -> int | None:
        with suppress(OSError), router.dial() as line:
            line.settimeout(patience)
            return send_request(line, "nobody", self._secret)
        return None
