"""One actor's connections and model calls across one fault. Only those of its victims may end."""

from __future__ import annotations

import threading
from collections import Counter
from contextlib import ExitStack, closing
from typing import Any, Self

import psutil

from ax_api.demo.fake_provider import Answer, Call, FakeProvider
from bench.chaos.history import Violation
from bench.chaos.lines import Line, destination, new_word
from bench.chaos.rig import BaseRig, Router
from bench.chaos.scene import Scene
from bench.chaos.subject import PATIENCE_SECONDS, retry
from substrate.client.blocking import Actor
from substrate.proto import control_pb2 as pb

KEY = "sk-chaos"
CALL_TOKENS = 10**6  # Far more than all estimates for cut calls together, so that whole calls can be counted.


def _grant(rig: BaseRig, actor: Actor, provider: str, rules: list[str]) -> None:
    model = pb.ModelRoute(name="m", provider="anthropic", model="m", base_url=provider)
    model.secret.name, model.secret.key = "model", "key"
    access = pb.Access(egress=rules, models=[model], max_tokens=10**12)
    request = pb.UpdateActorRequest(actor=pb.Ref(atespace=actor.atespace, name=actor.name), access=access)
    retry(lambda: rig.call("UpdateActor", request), "its access is edited")


class Connections:
    """`charged` lasts from fault to fault. It has, by actor, how many calls the ledger may show."""

    def __init__(self, rig: BaseRig, routers: list[Router], charged: dict[str, range]) -> None:
        self._rig, self._routers, self._charged = rig, routers, charged
        self._lines: list[Line] = []
        self._calls = self._held_call, self._late_call = new_word(), new_word()
        self._may_answer, self._cleanup = threading.Event(), ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._may_answer.set()
        self._cleanup.close()

    @staticmethod
    def prepare(rig: BaseRig, actor: Actor) -> None:
        """Before its first start, which is when it learns where its model is."""
        retry(lambda: rig.client.put_secret("model", {"key": KEY}) or True, "the Secret is stored")
        _grant(rig, actor, "http://provider.invalid", [])

    def open(self, actor: Actor, worker: pb.Worker) -> None:
        """One through each router, one outward, and a model call that the provider holds."""
        rig, enter = self._rig, self._cleanup.enter_context
        self._actor, self._worker, self._proxy = actor, psutil.Process(worker.pid), rig.proxy_of(worker)
        self._provider, outside = enter(FakeProvider(self._answer, KEY)), enter(destination(rig))
        host, port = enter(rig.offered(self._provider.server_port))
        _grant(rig, actor, f"http://{host}:{port}", [outside.rule])
        self._lines = [self._line(router) for router in self._routers]
        self._lines.append(enter(closing(outside.called_by(self._lines[0], self._proxy))))
        self._lines[0].ask("ask", self._held_call)
        retry(lambda: self._provider.calls, "the provider has the call")

    def use(self, *, answer_call: bool) -> None:
        """During the fault. The replies are read after it."""
        for line in self._lines:
            line.send("ask" if line is self._lines[0] else "echo", self._late_call)
        if answer_call:
            self._may_answer.set()

    def judge(self, scene: Scene[Any], rolled_back: bool) -> tuple[int, int]:
        """Returns how many were kept, and how many ended."""
        if not self._lines:
            return 0, 0
        self._may_answer.set()
        is_hit = rolled_back or self._worker in scene.victims
        kept = [line for line in self._lines if line.reply() == self._late_call and line.echoes()]
        for line in self._lines:
            if line not in kept and not is_hit and line.owner not in scene.victims:
                raise Violation(f"{line.name} was reset, though neither its holder nor its actor was hit")
            if line in kept and rolled_back:
                raise Violation(f"{line.name} outlived its actor's rollback")

        held, late = (self._result(word) for word in self._calls)
        if held != "answered" and not is_hit and self._proxy not in scene.victims:
            raise Violation(f"a model call that was in flight was lost: {held}")
        proxy_is_hit = any(each.process in scene.victims for each in self._routers if "proxy" in each.name)
        if late != "answered" and not (is_hit or proxy_is_hit or scene.stops_redis):
            raise Violation(f"a model call that was made during the fault was lost: {late}")
        seen = Counter(call.body["text"] for call in self._provider.calls)
        if max(seen.values()) > 1 or (len(seen) > len(self._calls) and not rolled_back):
            raise Violation(f"a model call was sent twice: {seen}")
        answered = [held, late].count("answered")
        self._require_charged_once(answered, len(seen), scene.loses_writes)
        return len(kept) + answered, len(self._lines) + len(self._calls) - len(kept) - answered

    def _result(self, word: str) -> str:
        return retry(lambda: self._line(self._routers[0]).ask("result", word) or "", "its call ends")

    def _require_charged_once(self, answered: int, sent: int, loses_writes: bool) -> None:
        before = self._charged.get(self._actor.id, range(1))
        allowed = range(before.start + (0 if loses_writes else answered), before.stop + sent)

        def is_charged() -> bool:
            charged = self._actor.info().usage.prompt_tokens // CALL_TOKENS
            if charged >= allowed.stop:
                raise Violation(f"{charged} model calls were charged, and at most {allowed[-1]} were sent")
            self._charged[self._actor.id] = range(charged, allowed.stop)
            return charged in allowed

        retry(is_charged, f"the {allowed.start} model calls that were answered are charged")

    def _line(self, router: Router) -> Line:
        name, token = self._actor.name, self._rig.client.endpoint.token
        line = retry(lambda: Line.through(router, name, token), f"{router.name} reaches {name}")
        assert line
        return self._cleanup.enter_context(closing(line))

    def _answer(self, call: Call) -> Answer:
        if call.body["text"].startswith(f"{self._held_call}-"):
            self._may_answer.wait(10 * PATIENCE_SECONDS)
        return Answer(prompt_tokens=CALL_TOKENS)
