"""Checks the counters' replies, and chooses the order of the requests. No I/O."""

from __future__ import annotations

import json
from dataclasses import dataclass
from random import Random

# After this many requests to others, an actor that is still in memory has been frozen.
REVISIT_DISTANCE = 5
REVISIT_EVERY = 10


@dataclass
class Expected:
    secret: str = ""
    count: int = 0
    journal: str = ""


class ReplyChecker:
    """Tracks the state that each counter should have, and lists the replies that differ from it."""

    def __init__(self) -> None:
        self.wrong: list[str] = []
        self._expected: dict[str, Expected] = {}
        self._secrets: set[str] = set()

    def check(self, name: str, sent: str, reply: bytes) -> None:
        expected = self._expected.setdefault(name, Expected())
        expected.count += 1
        expected.journal += sent
        try:
            answered = Expected(**json.loads(reply))
        except (ValueError, TypeError):
            self.wrong.append(f"{name} answered {reply[:200]!r}")
            return
        if not expected.secret and answered.secret not in self._secrets:
            expected.secret = answered.secret
            self._secrets.add(answered.secret)
        if answered != expected or not answered.secret:
            self.wrong.append(f"{name} answered {answered}, not {expected}")


def visits(actors: int, rounds: int, random: Random) -> list[int]:
    """The order of requests: every actor once a round, and now and then a recent one again."""
    order: list[int] = []
    for _ in range(rounds):
        for actor in random.sample(range(actors), actors):
            order.append(actor)
            if len(order) % REVISIT_EVERY == 0:
                order.append(order[-REVISIT_DISTANCE])
    return order
