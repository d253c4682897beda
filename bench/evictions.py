"""What the evictions cost that the scheduler's policy, LRU and Belady's rule choose on the same traces."""

from __future__ import annotations

import itertools
import math
import time
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Sequence
from random import Random
from statistics import geometric_mean
from typing import Protocol

from sortedcontainers import SortedList

from bench.harness import Bench
from bench.traces import TRACES, Use
from bench.usage import MIB
from scheduler.placement.eviction import EvictionOrder, History

SEEDS = range(1000, 1003)  # The policy was tuned on seeds below 100.
USES = 20_000
MEMORY_SHARES = (0.1, 0.25, 0.5, 0.75)  # Of what all the actors take.
SAVE_INTERVAL = 60
RESIDENTS = 64, 65_536


# In seconds, fitted to `small_server` and `sizes`.
def restore_cost(size: int) -> float:
    return 0.15 + 0.7 * size / 2**30


def save_cost(size: int) -> float:
    return 0.19 + 1.1 * size / 2**30


class Policy(Protocol):
    def use(self, step: int, use: Use) -> None: ...
    def evict(self, now: float) -> int: ...
    def saved(self, actor: int) -> None: ...


class Ours:
    def __init__(self, sizes: Sequence[int]) -> None:
        self._sizes = sizes
        self._order: EvictionOrder[int] = EvictionOrder()
        self._histories: defaultdict[int, History] = defaultdict(History)

    def use(self, step: int, use: Use) -> None:
        now, actor, expected_idle = use
        if actor not in self._order:
            self._order.add(actor, self._histories[actor], atespace="default", size=self._sizes[actor])
        self._order.use(actor, now)
        self._order.update(actor, clean=False)
        if expected_idle:
            self._order.expect_idle(actor, now + expected_idle)

    def evict(self, now: float) -> int:
        _, actor = next(self._order.victims(now))
        self._order.remove(actor)
        return actor

    def saved(self, actor: int) -> None:
        self._order.update(actor, clean=True)


class LeastRecentlyUsed:
    def __init__(self) -> None:
        self._residents: OrderedDict[int, None] = OrderedDict()

    def use(self, step: int, use: Use) -> None:
        self._residents[use.actor] = None
        self._residents.move_to_end(use.actor)

    def evict(self, now: float) -> int:
        return self._residents.popitem(last=False)[0]

    def saved(self, actor: int) -> None:
        pass


class Belady:
    """Knows the future, and evicts the actor that is wanted last. With mixed sizes, that is not optimal."""

    def __init__(self, trace: Sequence[Use]) -> None:
        self._next_step = [math.inf] * len(trace)
        last_step: dict[int, int] = {}
        for step, use in enumerate(trace):
            if use.actor in last_step:
                self._next_step[last_step[use.actor]] = step
            last_step[use.actor] = step
        self._residents: SortedList[tuple[float, int]] = SortedList()

    def use(self, step: int, use: Use) -> None:
        self._residents.discard((step, use.actor))
        self._residents.add((self._next_step[step], use.actor))

    def evict(self, now: float) -> int:
        return self._residents.pop()[1]

    def saved(self, actor: int) -> None:
        pass


def replay(policy: Policy, trace: Sequence[Use], sizes: Sequence[int], memory: float) -> float:
    """The cost of saving each dirty victim, and of restoring each victim that is wanted again."""
    cost = 0.0
    residents: set[int] = set()
    evicted: set[int] = set()
    dirty: dict[int, float] = {}  # When each is next saved.
    saves: deque[tuple[float, int]] = deque()
    for step, use in enumerate(trace):
        while saves and saves[0][0] <= use.at:
            due, actor = saves.popleft()
            if dirty.get(actor) == due:
                del dirty[actor]
                policy.saved(actor)
        if use.actor not in residents:
            memory -= sizes[use.actor]
            while memory < 0:
                victim = policy.evict(use.at)
                residents.remove(victim)
                evicted.add(victim)
                memory += sizes[victim]
                cost += save_cost(sizes[victim]) if dirty.pop(victim, None) else 0
            residents.add(use.actor)
            cost += restore_cost(sizes[use.actor]) if use.actor in evicted else 0
        if use.actor not in dirty:
            dirty[use.actor] = use.at + SAVE_INTERVAL
            saves.append((use.at + SAVE_INTERVAL, use.actor))
        policy.use(step, use)
    return cost


def costs(kind: str, seed: int, uses: int = USES) -> Iterable[tuple[float, float, float]]:
    """Ours, LRU's and Belady's, for each size of memory."""
    random = Random(f"{kind} {seed}")
    spread = random.uniform(0.7, 1.5)
    sizes = [
        int(min(32 + random.lognormvariate(4, spread), 1024) * MIB) for _ in range(random.randrange(80, 250))
    ]
    trace = list(itertools.islice(TRACES[kind](random, len(sizes)), uses))
    for share in MEMORY_SHARES:
        memory = max(share * sum(sizes), *sizes)
        yield (
            replay(Ours(sizes), trace, sizes, memory),
            replay(LeastRecentlyUsed(), trace, sizes, memory),
            replay(Belady(trace), trace, sizes, memory),
        )


def replacement_seconds(residents: int, rounds: int) -> float:
    """The policy's CPU time for a use, the choice of a victim, and its replacement."""
    random = Random(0)
    policy = Ours([random.randrange(32, 512) * MIB for _ in range(residents)])
    for actor in range(residents):
        policy.use(0, Use(60 * actor / residents, actor))
    began = time.process_time()
    for step in range(rounds):
        now = 60 + 60 * step / residents
        policy.use(step, Use(now, random.randrange(residents)))
        policy.use(step, Use(now, policy.evict(now)))
    return (time.process_time() - began) / rounds


def run(bench: Bench) -> None:
    seeds, uses = (range(1), 5000) if bench.quick else (SEEDS, USES)
    results = {kind: [each for seed in seeds for each in costs(kind, seed, uses)] for kind in TRACES}
    results["all"] = list(itertools.chain(*results.values()))
    for kind, runs in results.items():
        # Geometric, so that the traces on which LRU does worst do not decide the result.
        ours, lru, belady = map(geometric_mean, zip(*runs, strict=True))
        target = 0.8 if kind == "all" else 1
        bench.compare(f"Cost of evictions, {kind} traces", "s", ours, lru, "LRU", at_most=target)
        bench.compare(f"The same by Belady's rule, {kind} traces", "s", belady, lru, "LRU")
    ours, lru, _ = max(results["all"], key=lambda each: each[0] / each[1])
    bench.compare(f"The worst of {len(results['all'])} replays", "s", ours, lru, "LRU", at_most=1)
    few, many = (1e6 * replacement_seconds(count, bench.rounds(20_000)) for count in RESIDENTS)
    name = f"The policy's CPU for a use and a replacement, at {RESIDENTS[1]:,} residents"
    bench.compare(name, "µs", many, few, f"{RESIDENTS[0]} residents")
    bench.series["ours, LRU and Belady"] = results
