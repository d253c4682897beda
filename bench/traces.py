"""Synthetic sequences of requests, for `evictions`. The seed chooses a trace's parameters too."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable, Iterator
from random import Random
from typing import NamedTuple


class Use(NamedTuple):
    at: float
    actor: int
    expected_idle: float = 0  # The wait that the actor then announces, which need not be the real one.


def zipf_weights(count: int, exponent: float) -> list[float]:
    """Cumulative, for `Random.choices`."""
    return list(itertools.accumulate(rank**-exponent for rank in range(1, count + 1)))


def zipf(random: Random, actors: int) -> Iterator[Use]:
    """Independent requests, of which a few actors get most."""
    weights, rate, now = zipf_weights(actors, random.uniform(0.7, 1.2)), random.uniform(2, 20), 0.0
    while True:
        now += random.expovariate(rate)
        yield Use(now, random.choices(range(actors), cum_weights=weights)[0])


def looping(random: Random, actors: int) -> Iterator[Use]:
    """A poller visits the actors in turn, and now and then skips one."""
    rate, skipped, now = random.uniform(1, 10), random.uniform(0, 0.2), 0.0
    for actor in itertools.cycle(range(actors)):
        now += random.expovariate(rate)
        if random.random() >= skipped:
            yield Use(now, actor)


def bursty(random: Random, actors: int) -> Iterator[Use]:
    """Sessions of several requests, with long pauses between them. Recency predicts these well."""
    length, gap, pause = random.uniform(4, 20), random.uniform(1, 8), random.uniform(200, 1000)

    def sessions(actor: int) -> Iterator[Use]:
        own_pause, now = pause * random.lognormvariate(0, 0.7), 0.0
        while True:
            now += random.expovariate(1 / own_pause)
            for _ in range(math.ceil(random.expovariate(1 / length))):
                now += random.expovariate(1 / gap)
                yield Use(now, actor)

    return heapq.merge(*map(sessions, range(actors)))


def agent(random: Random, actors: int) -> Iterator[Use]:
    """Agents alternate between tools and one of three models, and at times wait for a person.

    An agent announces its model's median wait. The real one varies widely, and a person's is not announced.
    """
    medians = [random.uniform(2, 6), random.uniform(8, 20), random.uniform(30, 90)]
    spread, person = random.uniform(0.3, 0.9), random.uniform(0.02, 0.15)

    def steps(actor: int) -> Iterator[Use]:
        median, now = random.choice(medians), random.uniform(0, 100)
        while True:
            for _ in range(random.randrange(3)):
                yield Use(now, actor)
                now += random.expovariate(1)
            if random.random() < person:
                yield Use(now, actor)
                now += random.expovariate(1 / 300)
            else:
                yield Use(now, actor, median)
                now += median * random.lognormvariate(0, spread)

    return heapq.merge(*map(steps, range(actors)))


TRACES: dict[str, Callable[[Random, int], Iterator[Use]]] = {
    "Zipf": zipf,
    "looping": looping,
    "bursty": bursty,
    "agent": agent,
}
