"""Decides which of a worker's residents hold its slots, which are permits to run. No I/O and no clock.

Requests come first, then actors that may have a timer due, then batch work, which takes time slices.
See docs/internals/residency.md.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Generic, TypeVar

from sortedcontainers import SortedKeyList

from substrate.protocol.messages import Streams
from substrate.worker.round_robin import RoundRobin

T = TypeVar("T")

SLICE_SECONDS = 0.5
REQUEST_CPU_SECONDS = 0.05  # A request that uses more goes on as batch work.
MOMENT_SECONDS = 0.02  # Long enough to see whether a thawed actor has work.
SHORT_SLICE_SECONDS = 0.1  # A timer does not cut batch work shorter than this.
UNFROZEN_PER_SLOT = 4
# Every actor that takes slices must be saved once in each interval, so only this many take them at a time.
IN_ROTATION_PER_SLOT = 3
_LONGEST_DEFERRAL = 15.0  # With no vacancy for this long, one more joins the rotation.
_SHORTEST_SLEEP, _LONGEST_SLEEP_OF_FEW, _THAWS_PER_SECOND = 0.05, 0.25, 25
_LONGEST_UNPROBED, _LOOKS_PER_SECOND = 16, 8
_STARVED_SECONDS, _OVERDUE_SHARE = 3.0, 0.2  # The share is of one slot.
_LARGEST_LEAD = 2.0  # CPU seconds that a newcomer may be ahead of, or behind, those that wait.


class RunState(Enum):
    UNQUEUED = auto()  # It is starting, or being saved.
    RUNNING = auto()  # It has a slot.
    UNFROZEN = auto()  # Idle with no slot, and left unfrozen so that a time-out is neither early nor late.
    READY = auto()  # Frozen, and waiting for a slot.
    BLOCKED = auto()  # Frozen, and waiting to be admitted.
    DEFERRED = auto()  # Batch work that is frozen, and waits for a place in the rotation.
    AWAITING_TIMER = auto()  # Frozen, and thawed now and then in case it has a timer.
    AWAITING_DATA = auto()  # Frozen until data comes.


class Need(Enum):
    REQUEST = auto()
    TIMER = auto()  # Nothing, unless a timer of its own is due.
    BATCH = auto()


@dataclass(slots=True, eq=False)
class Runner(Generic[T]):
    """What the queue knows of one resident."""

    owner: T
    atespace: str
    priority: int = 0
    weight: float = 1.0  # The cores that it asked for.
    only_serves_calls: bool = False  # It has nothing to do while no stream is open.
    run_state: RunState = RunState.UNQUEUED
    need: Need = Need.REQUEST
    streams: Streams = Streams.NONE
    has_timers: bool = True  # It has processes that work unprompted, or has not said otherwise.
    has_timeout: bool = False  # Its guest is timing a process.
    probed: bool = False  # Its guest has reported those two since the last traffic.
    probed_at: float = 0.0
    idle: bool = False  # Its latest sample showed no work.
    active_at: float = 0.0
    since: float = 0.0  # When it entered its present state.
    until: float = 0.0  # Awaiting a timer: when it is thawed. Running: the end of its slice.
    protected_until: float = 0.0
    boost_at: float = 0.0  # Batch work with steady traffic jumps the queue no sooner than this.
    used: float = 0.0  # CPU seconds since it got its slot, or its latest request.
    virtual_time: float = 0.0  # CPU used, for each core asked for.
    working_samples: int = 0
    has_rotated: bool = False  # It has had a place in the rotation at some time.
    order: int = 0

    def __post_init__(self) -> None:
        self.has_timers = not self.only_serves_calls

    @property
    def is_timed(self) -> bool:
        return self.streams is Streams.CALL or self.has_timeout

    @property
    def wants_cpu(self) -> bool:
        """Whether it is frozen with work in hand."""
        is_waiting = self.run_state in (RunState.READY, RunState.BLOCKED, RunState.DEFERRED)
        return is_waiting and self.need is not Need.TIMER


class RunQueue(Generic[T]):
    """Each method only records what happened. `plan` then says which runners changed state.

    `admit` says whether a frozen runner may run at all. If it refuses, call `unblock` when it may.
    `is_dirty` says whether a runner has been admitted since it was last saved.
    """

    def __init__(
        self,
        slots: int,
        freeze_after: float,
        admit: Callable[[Runner[T]], bool],
        is_dirty: Callable[[Runner[T]], bool],
    ) -> None:
        self.slots, self.freeze_after, self._admit, self._is_dirty = slots, freeze_after, admit, is_dirty
        self.running: dict[Runner[T], None] = {}
        self.unfrozen: dict[Runner[T], None] = {}
        self._ready: dict[Need, RoundRobin[Runner[T]]] = {
            Need.REQUEST: RoundRobin(lambda runner: (-runner.priority, runner.order)),
            Need.TIMER: RoundRobin(lambda runner: (-runner.priority, runner.order)),
            Need.BATCH: RoundRobin(_batch_order),
        }
        self._deferred = RoundRobin[Runner[T]](_batch_order)
        self._blocked_batch: set[Runner[T]] = set()
        self._rotated_at = 0.0
        self._asleep = SortedKeyList[Runner[T], tuple[float, int]](key=lambda each: (each.until, each.order))
        self._changed: dict[Runner[T], None] = {}
        self._awaiting_boost: dict[Runner[T], None] = {}
        self._orders = itertools.count()
        self._overdue_at = dict.fromkeys(Need, 0.0)
        self._timer_went_last = False
        self._crowded_until = -math.inf

    @property
    def waiting(self) -> int:
        return sum(map(len, self._ready.values())) + len(self._deferred)

    @property
    def next_thaw(self) -> float:
        return self._asleep[0].until if self._asleep else math.inf

    def is_crowded(self, now: float) -> bool:
        """Whether a request has lately had to take another actor's slot."""
        return now < self._crowded_until

    # What happened

    def on_data(self, runner: Runner[T], now: float) -> None:
        """Frames have come for it."""
        self.on_output(runner, now)
        if runner.run_state is RunState.UNQUEUED:
            runner.need = Need.REQUEST
        elif runner.run_state is RunState.RUNNING:
            if runner.idle or runner.need is Need.TIMER:
                self._start(runner, Need.REQUEST, now)
        elif runner.run_state is RunState.READY and runner.need is Need.BATCH and now < runner.boost_at:
            self._awaiting_boost[runner] = None
        elif runner.need is not Need.REQUEST or not runner.wants_cpu:
            self._make_ready(runner, Need.REQUEST, now)

    def on_output(self, runner: Runner[T], now: float) -> None:
        runner.active_at, runner.probed = now, runner.only_serves_calls

    def on_streams(self, runner: Runner[T], streams: Streams, now: float) -> None:
        runner.streams = streams
        if streams is Streams.CALL:  # It may leave a process behind.
            runner.has_timers = not runner.only_serves_calls
        if streams is Streams.NONE:
            runner.used = 0.0
        elif runner.run_state is RunState.AWAITING_DATA:
            self._sleep(runner, now)

    def on_status(self, runner: Runner[T], has_timers: bool, has_timeout: bool, now: float) -> None:
        """Its guest has answered a probe or a barrier, and no traffic has passed since that was sent."""
        runner.has_timers, runner.has_timeout = has_timers, has_timeout
        runner.probed, runner.probed_at = True, now
        self._rest_if_quiet(runner, now)

    def on_seen_working(self, runner: Runner[T]) -> None:
        """Its guest has found a process at work during a save, which the host can miss on a busy machine."""
        if runner.run_state is RunState.UNQUEUED and runner.need is Need.TIMER:
            runner.need, runner.idle = Need.BATCH, False

    def on_sample(self, runner: Runner[T], used: float, working: bool, now: float) -> None:
        """It has used `used` seconds of CPU since the last sample."""
        runner.used += used
        runner.virtual_time += used / runner.weight
        runner.working_samples = runner.working_samples + 1 if working else 0
        if runner.working_samples > 1:  # The first may be only the cost of its thaw.
            self.on_output(runner, now)
        runner.idle = not working and now - max(runner.active_at, runner.since) >= MOMENT_SECONDS / 2
        if working and runner.run_state is RunState.UNFROZEN:
            self._make_ready(runner, Need.REQUEST if now >= runner.boost_at else Need.BATCH, now)
        elif not runner.idle and (runner.used > REQUEST_CPU_SECONDS or now >= runner.until):
            runner.need = Need.BATCH
        self._rest_if_quiet(runner, now)

    def needs_probe(self, runner: Runner[T], now: float) -> bool:
        """Whether it could be frozen for good if its guest said that nothing is left to do."""
        quiet = now - runner.active_at
        if runner.streams is Streams.CALL or quiet < (0 if runner.need is Need.TIMER else self.freeze_after):
            return False
        # A process may end without a word.
        is_stale = runner.has_timers and now - runner.probed_at >= min(max(quiet / 2, 1), _LONGEST_UNPROBED)
        return is_stale or not runner.probed

    def hold(self, runner: Runner[T], now: float) -> None:
        """Take it out of the queue, until `release` or for good."""
        has_served = runner.only_serves_calls and runner.streams is Streams.NONE
        self._move(runner, RunState.UNQUEUED, now)
        if runner.idle or has_served:
            runner.need = Need.TIMER

    def release(self, runner: Runner[T], now: float) -> None:
        """Put it back. One that was waiting for nothing but a timer or data remains frozen."""
        if runner.need is Need.TIMER and not runner.is_timed:
            self._sleep(runner, now)
        else:
            self._make_ready(runner, runner.need, now)

    def unblock(self, runner: Runner[T], now: float) -> None:
        if runner.run_state is RunState.BLOCKED:
            self._make_ready(runner, runner.need, now)

    # Decisions

    def plan(self, now: float) -> list[Runner[T]]:
        """Hand out slots. Returns the runners whose state has changed since the last call."""
        while self.next_thaw <= now:
            self._make_ready(self._asleep[0], Need.TIMER, now)
        for runner in [each for each in self._awaiting_boost if now >= each.boost_at]:
            self._make_ready(runner, Need.REQUEST, now)
        if self._ready[Need.BATCH]:
            for runner in [each for each in self.running if each.need is Need.BATCH and now >= each.until]:
                self._preempt(runner, now)
        self._fill_rotation(now)
        while self._grant_one(now):
            pass
        changed, self._changed = list(self._changed), {}
        return changed

    @property
    def _rotation_is_full(self) -> bool:
        return len(self._ready[Need.BATCH]) + len(self._blocked_batch) >= IN_ROTATION_PER_SLOT * self.slots

    def _fill_rotation(self, now: float) -> None:
        while self._deferred and not self._rotation_is_full:
            self._enqueue(self._deferred.next(), Need.BATCH, now)
        for runner in self._deferred.firsts():
            if not self._is_behind_its_own(runner):
                self._enqueue(runner, Need.BATCH, now)
        if self._deferred and now - self._rotated_at >= _LONGEST_DEFERRAL:
            self._enqueue(self._deferred.longest_waiting(), Need.BATCH, now)

    def _must_defer(self, runner: Runner[T]) -> bool:
        """Whether batch work waits outside the rotation, where it needs at most one more save."""
        is_new_job = not runner.has_rotated and runner.streams is Streams.NONE
        is_crowded = self._rotation_is_full or bool(self._deferred)
        return is_crowded and (is_new_job or not self._is_dirty(runner)) and self._is_behind_its_own(runner)

    def _is_behind_its_own(self, runner: Runner[T]) -> bool:
        """Whether batch work of its atespace, with at least its priority, waits in the rotation."""
        waiting = (self._ready[Need.BATCH].first_of(runner.atespace), *self._blocked_batch)
        return any(
            each
            and each is not runner
            and each.atespace == runner.atespace
            and each.priority >= runner.priority
            for each in waiting
        )

    def _grant_one(self, now: float) -> bool:
        if self._grant_overdue(Need.BATCH, SHORT_SLICE_SECONDS, now):
            return True
        if self._grant_overdue(Need.TIMER, MOMENT_SECONDS, now):
            return True
        later = (Need.BATCH, Need.TIMER) if self._timer_went_last else (Need.TIMER, Need.BATCH)
        for need in (Need.REQUEST, *later):
            if self._ready[need] and self._free_a_slot(need, now):
                self._start(self._ready[need].next(), need, now)
                if need is not Need.REQUEST:
                    self._timer_went_last = need is Need.TIMER
                return True
        return False

    def _grant_overdue(self, need: Need, seconds: float, now: float) -> bool:
        """Give a short turn to the one that has waited longest, so that no request or priority starves it."""
        if not self._ready[need] or now < self._overdue_at[need]:
            return False
        runner, is_crowded_out = self._ready[need].longest_waiting(), bool(self._ready[Need.REQUEST])
        if now - runner.since < (SLICE_SECONDS if is_crowded_out else _STARVED_SECONDS):
            return False
        if not self._free_a_slot(Need.REQUEST if is_crowded_out else need, now):
            return False
        self._start(runner, need, now)
        runner.protected_until, self._overdue_at[need] = now + seconds, now + seconds / _OVERDUE_SHARE
        runner.until = now + SHORT_SLICE_SECONDS
        return True

    def _free_a_slot(self, need: Need, now: float) -> bool:
        if len(self.running) < self.slots:
            return True
        costs = [(cost, each) for each in self.running if (cost := _cost_to_preempt(each, need, now))]
        if costs:
            if need is Need.REQUEST:
                self._crowded_until = now + self.freeze_after
            self._preempt(min(costs, key=lambda pair: pair[0])[1], now)
        return bool(costs)

    def _start(self, runner: Runner[T], need: Need, now: float) -> None:
        self._move(runner, RunState.RUNNING, now)
        jumped_the_queue = need is Need.REQUEST and runner.working_samples > 1
        runner.until = now + (SHORT_SLICE_SECONDS if jumped_the_queue else SLICE_SECONDS)
        runner.need, runner.used, runner.idle, runner.protected_until = need, 0.0, False, 0.0
        if need is Need.REQUEST:
            runner.boost_at = now + SLICE_SECONDS

    def _preempt(self, runner: Runner[T], now: float) -> None:
        if not runner.idle and (runner.need is Need.BATCH or runner.working_samples > 1):
            self._make_ready(runner, Need.BATCH, now)
        elif runner.is_timed and len(self.unfrozen) < UNFROZEN_PER_SLOT * self.slots:
            self._move(runner, RunState.UNFROZEN, now)
        else:
            self._sleep(runner, now)

    def _rest_if_quiet(self, runner: Runner[T], now: float) -> None:
        if runner.is_timed or not runner.idle:
            return
        is_done = runner.probed and not runner.has_timers and now - runner.active_at >= self.freeze_after
        # Its slot will soon be wanted anyway, and meanwhile even an idle sandbox uses CPU.
        is_done |= self.is_crowded(now) and not runner.has_timers and runner.streams is Streams.NONE
        if runner.run_state is RunState.UNFROZEN or (runner.run_state is RunState.RUNNING and is_done):
            self._sleep(runner, now)

    def _sleep(self, runner: Runner[T], now: float) -> None:
        self._move(runner, RunState.AWAITING_DATA, now)
        runner.need, runner.working_samples, quiet = Need.TIMER, 0, now - runner.active_at
        if runner.streams is not Streams.NONE or runner.has_timers:
            runner.until = now + _sleep_seconds(quiet, len(self._asleep))
        elif runner.only_serves_calls or (runner.idle and runner.probed and quiet >= self.freeze_after):
            return
        else:  # A server that has replied gets one more look, for what it does afterwards.
            wait = max(self.freeze_after, len(self._asleep) / _LOOKS_PER_SECOND)
            runner.until = max(runner.active_at + wait, now + _SHORTEST_SLEEP)
        runner.run_state = RunState.AWAITING_TIMER
        self._asleep.add(runner)

    def _make_ready(self, runner: Runner[T], need: Need, now: float) -> None:
        if need is Need.BATCH and self._must_defer(runner):
            self._move(runner, RunState.DEFERRED, now)
            runner.need, runner.idle = need, False
            self._rotated_at = self._rotated_at if self._deferred else now
            self._deferred.add(runner)
        else:
            self._enqueue(runner, need, now)

    def _enqueue(self, runner: Runner[T], need: Need, now: float) -> None:
        if runner.run_state is RunState.DEFERRED and need is Need.BATCH:
            self._rotated_at = now
        self._move(runner, RunState.BLOCKED, now)
        runner.need, runner.idle = need, False
        runner.has_rotated |= need is Need.BATCH
        if not self._admit(runner):
            if need is Need.BATCH:
                self._blocked_batch.add(runner)
            return
        if need is Need.BATCH and (first := self._ready[need].first_of(runner.atespace)):
            lead = _LARGEST_LEAD / min(runner.weight, first.weight)
            behind = min(max(runner.virtual_time - first.virtual_time, -lead), lead)
            runner.virtual_time = first.virtual_time + behind
        runner.run_state = RunState.READY
        self._ready[need].add(runner)

    def _move(self, runner: Runner[T], run_state: RunState, now: float) -> None:
        if runner.run_state is RunState.READY:
            self._ready[runner.need].remove(runner)
            self._awaiting_boost.pop(runner, None)
        elif runner.run_state is RunState.AWAITING_TIMER:
            self._asleep.remove(runner)
        elif runner.run_state is RunState.DEFERRED:
            self._deferred.remove(runner)
        self._blocked_batch.discard(runner)
        for table, its_state in ((self.running, RunState.RUNNING), (self.unfrozen, RunState.UNFROZEN)):
            table.pop(runner, None)
            if run_state is its_state:
                table[runner] = None
        runner.run_state, runner.since, runner.order = run_state, now, next(self._orders)
        self._changed[runner] = None


def _batch_order(runner: Runner[T]) -> tuple[float, ...]:
    return -runner.priority, runner.virtual_time, runner.order


def _cost_to_preempt(runner: Runner[T], need: Need, now: float) -> tuple[float, ...] | None:
    """Ranks a running actor for giving up its slot, the lowest first. None if it keeps it."""
    if runner.idle:
        return 0, runner.active_at
    if need is Need.BATCH or now < runner.protected_until:
        return None
    has_replied = runner.need is Need.REQUEST and runner.streams is Streams.NONE and runner.since < now
    if has_replied and need is Need.REQUEST:
        return 1, runner.active_at
    if runner.need is Need.BATCH and (need is Need.REQUEST or now - runner.since >= SHORT_SLICE_SECONDS):
        return 2, runner.since
    return None


def _sleep_seconds(quiet: float, sleepers: int) -> float:
    """How long to leave an actor that may have a timer. The longer quiet, and the more such, the longer."""
    share = min(max(sleepers / 32, 1 / 8), 1.0)
    longest = max(_LONGEST_SLEEP_OF_FEW, sleepers / _THAWS_PER_SECOND)
    return min(max(quiet * share, _SHORTEST_SLEEP), longest)
