"""Many small servers, each checked at every visit."""

from __future__ import annotations

from ax_api.demo.job import COUNTER, COUNTER_PORT
from bench.locust.programs import Expected
from substrate.client.blocking import Actor, Client


class Counter:
    def __init__(self, actor: Actor) -> None:
        self.actor, self._expected = actor, Expected()

    def visit(self) -> str:
        """Returns the tier. One caller at a time."""
        reply = self.actor.request("POST", "/", content=b"x")
        self._expected.check(reply.json(), "x")
        return reply.headers["ate-tier"]


def counters(client: Client, count: int) -> list[Counter]:
    client.create_template("counter", command=COUNTER, port=COUNTER_PORT, golden=True)
    return [Counter(client.create(f"counter-{number}", template="counter")) for number in range(count)]
