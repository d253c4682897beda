"""Keeps the bound on lost work: decides when each resident is saved, and when a clean one may run. No I/O.

A resident is dirty from the moment that it may run until a save captures it. A worker holds no more dirty
residents than it can save in one interval, so past that a clean one waits for another's save.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from scheduler.policy import backoff

Key = TypeVar("Key", bound=Hashable)

BACKLOG_SHARE = 0.75  # Of the interval. The rest is for saves that take longer than expected.
SLOW_SECONDS, SLOW_FACTOR = 5.0, 4  # Slower saves do not count toward the limit, up to this many times it.
# With no save ending for this long, and this many times what was expected, waiting would gain nothing.
STUCK_SECONDS, STUCK_FACTOR = 10.0, 8
ANSWER_SECONDS, RETRY_SECONDS = 0.25, 5.0
_BACKGROUND_SHARE = 4  # While callers wait, one admission in this many goes to an actor with none.
_FIXED_BYTES, _TYPICAL_BYTES = 4 << 20, 256 << 20
_FIRST_SECONDS_PER_BYTE, _SMOOTHING = 0.0025 / (1 << 20), 0.1
# With this many dirty, a wrong guess at the cost of a save could make some late, so a few are saved early.
_MANY_DIRTY, _FIRST_SAMPLES = 32, 8
_OWN_MARGIN = 2  # One save varies more than the sum of many.
_WIDEST_GAP = 1 / 60  # Of the interval. A few actors need not be saved much earlier than they are due.


@dataclass(slots=True)
class _Work:
    since: float
    size: int
    failures: int = 0
    retry_at: float = 0.0


@dataclass(slots=True)
class _Request:
    asked_at: float
    size: int
    is_retry: bool
    began_at: float | None = None


class UnsavedWork(Generic[Key]):
    """`limit` saves run at once, and twice as many residents may always be dirty. Sizes are in bytes.

    `is_in_call` says whether a resident is in a call that must return before it can be saved.
    """

    def __init__(
        self, interval: float, limit: int, is_in_call: Callable[[Key], bool] = lambda _: False
    ) -> None:
        self.interval, self._limit, self._is_in_call = interval, limit, is_in_call
        # Clean residents that want to run, with their sizes: for a caller, and for any other reason.
        self._urgent: dict[Key, int] = {}
        self._background: dict[Key, int] = {}
        self._admissions = 0
        self._dirty: dict[Key, _Work] = {}  # The oldest first.
        self._retrying: dict[Key, _Work] = {}  # Dirty, but unable to be saved now. They hold up nobody.
        self._captured: dict[Key, _Work] = {}
        self._requests: dict[Key, _Request] = {}
        self._backlog = 0.0  # Seconds to save all of `_dirty`.
        self._due = 0
        self._peak, self._peak_at = 0, 0.0  # The most that were dirty at once lately.
        self._progress_at = 0.0
        self._samples = 0
        self._mean_bytes = float(_TYPICAL_BYTES)
        self._mean_seconds = _TYPICAL_BYTES * _FIRST_SECONDS_PER_BYTE

    def __bool__(self) -> bool:
        return bool(self._dirty or self._retrying or self._captured or self.waiting)

    @property
    def waiting(self) -> int:
        return len(self._urgent) + len(self._background)

    def is_dirty(self, key: Key) -> bool:
        return key in self._dirty or key in self._retrying

    def oldest(self, now: float) -> float:
        """The age of the oldest work that no committed snapshot holds."""
        works = (
            *itertools.islice(self._dirty.values(), 1),
            *self._retrying.values(),
            *self._captured.values(),
        )
        return max((now - work.since for work in works), default=0.0)

    # Admission

    def admit(self, key: Key, size: int, now: float, *, urgent: bool = True) -> bool:
        """Whether the resident may run now. If not, `admit_waiting` names it later."""
        if self.is_dirty(key):
            return True
        if self.waiting or not self._has_room(size, now):
            if urgent:
                self._background.pop(key, None)
            (self._urgent if urgent or key in self._urgent else self._background)[key] = size
            return False
        self._add(key, size, now)
        return True

    def admit_waiting(self, now: float) -> list[Key]:
        admitted = []
        while self.waiting:
            is_background_turn = (
                self._background and self._admissions % _BACKGROUND_SHARE == _BACKGROUND_SHARE - 1
            )
            queue = self._background if is_background_turn or not self._urgent else self._urgent
            key = next(iter(queue))
            if not self._has_room(queue[key], now):
                break
            self._add(key, queue.pop(key), now)
            self._admissions += 1
            admitted.append(key)
        return admitted

    def resize(self, key: Key, size: int) -> None:
        if work := self._dirty.get(key):
            self._backlog += self._cost(size) - self._cost(work.size)
            work.size = size

    def remove(self, key: Key, now: float) -> None:
        self._take_dirty(key)
        for table in (self._urgent, self._background, self._retrying, self._captured):
            table.pop(key, None)
        if self._requests.pop(key, None):
            self._progress_at = now

    # Saves

    def review(self, now: float) -> None:
        """Work out how many saves must start now, if they are to be evenly apart and none late."""
        for key, request in list(self._requests.items()):
            waited = 0.0 if request.began_at is not None else now - request.asked_at
            if waited > ANSWER_SECONDS and self._is_in_call(key):
                del self._requests[key]
                if work := self._take_dirty(key) or self._retrying.get(key):
                    self._retrying[key], work.retry_at = work, now + RETRY_SECONDS
            elif waited > RETRY_SECONDS:
                del self._requests[key]
        self._backlog = sum(self._cost(work.size) for work in self._dirty.values())
        # By the recent peak, or each save would widen the gap, and so make the next one due at once.
        if len(self._dirty) >= self._peak or now - self._peak_at > self.interval:
            self._peak, self._peak_at = len(self._dirty), now
        even_gap = self.interval * min(BACKLOG_SHARE / max(self._peak, 1), _WIDEST_GAP)
        self._due, ends_at = 0, now
        for count, key in enumerate(self._unrequested(), 1):
            work = self._dirty[key]
            own_end = ends_at + max(_OWN_MARGIN * self._duration(work.size), even_gap)
            ends_at += max(self._cost(work.size) / BACKLOG_SHARE, even_gap)
            if (late := own_end - work.since - self.interval) >= 0:
                self._due = max(self._due, min(count, 1 + int(late / even_gap)))
        if len(self._dirty) >= _MANY_DIRTY:
            self._due = max(self._due, _FIRST_SAMPLES - self._samples - len(self._requests))

    def saves_to_request(self, now: float) -> list[Key]:
        """The residents whose saves should be requested now. Call it after `review`, and as saves end."""
        wanted = max(self._due, self.waiting)
        keys = list(itertools.islice(self._unrequested(), min(wanted, self._room(now, retries=False))))
        self._due = max(self._due - len(keys), 0)
        due = (
            key for key, work in self._retrying.items() if work.retry_at <= now and key not in self._requests
        )
        retries = sorted(due, key=lambda key: self._retrying[key].retry_at)[: self._room(now, retries=True)]
        for key in keys + retries:
            self._requests[key] = _Request(
                now, (self._dirty.get(key) or self._retrying[key]).size, key in self._retrying
            )
        for key in retries:
            self._retrying[key].retry_at = now  # So that the others come before its next try.
        return keys + retries

    def begin(self, key: Key, now: float) -> None:
        """A save has been ordered, whoever asked for it."""
        if request := self._requests.get(key):
            if all(each.began_at is None for each in self._requests.values()):
                self._progress_at = now
            request.began_at = now

    def capture(self, key: Key) -> None:
        """A save holds all the resident's work so far. To run on, it must be admitted again."""
        if work := self._take_uncaptured(key):
            self._captured[key] = work

    def renew(self, key: Key, now: float) -> None:
        """A save found nothing to write. If the resident was admitted, it still is, as from now."""
        if work := self._take_uncaptured(key):
            self._add(key, work.size, now)

    def commit(self, key: Key, now: float) -> None:
        work, request = self._captured.pop(key, None), self._requests.get(key)
        if work and request and request.began_at is not None:
            self._measure(work.size, (now - request.began_at) / len(self._requests))
        self._requests.pop(key, None)
        self._progress_at = now

    def decline(self, key: Key) -> None:
        """A save was refused before it captured anything."""
        self._requests.pop(key, None)

    def fail(self, key: Key, now: float) -> None:
        """A save failed or was not committed, so its work is still unsaved."""
        self._requests.pop(key, None)
        self._progress_at = now
        newer = self._take_uncaptured(key)
        if work := self._captured.pop(key, newer):
            work.retry_at = now + backoff(work.failures, min(RETRY_SECONDS, self.interval), self.interval)
            work.failures += 1
            self._retrying[key] = work

    def _add(self, key: Key, size: int, now: float) -> None:
        if key not in self._retrying:
            self._dirty[key] = _Work(now, size)
            self._backlog += self._cost(size)

    def _take_dirty(self, key: Key) -> _Work | None:
        if work := self._dirty.pop(key, None):
            self._backlog -= self._cost(work.size)
        return work

    def _take_uncaptured(self, key: Key) -> _Work | None:
        return self._take_dirty(key) or self._retrying.pop(key, None)

    def _unrequested(self) -> Iterator[Key]:
        return (key for key in self._dirty if key not in self._requests)

    def _has_room(self, size: int, now: float) -> bool:
        if len(self._dirty) < 2 * self._limit or self._is_stuck(now):
            return True
        if (oldest := next(self._unrequested(), None)) is None:
            return True
        on_time = now - self._dirty[oldest].since <= self.interval
        return on_time and self._backlog + self._cost(size) <= BACKLOG_SHARE * self.interval

    def _is_stuck(self, now: float) -> bool:
        if (waited := now - self._progress_at) < STUCK_SECONDS:
            return False
        begun = [self._duration(each.size) for each in self._requests.values() if each.began_at is not None]
        return bool(begun) and waited > STUCK_FACTOR * sum(begun)

    def _room(self, now: float, *, retries: bool) -> int:
        requests = [request for request in self._requests.values() if request.is_retry == retries]
        begun = sum(request.began_at is not None for request in requests)
        prompt = sum(now - request.asked_at < SLOW_SECONDS for request in requests)
        return max(min(self._limit - prompt, SLOW_FACTOR * self._limit - begun), 0)

    def _duration(self, size: int) -> float:
        return (size + _FIXED_BYTES) * self._mean_seconds / self._mean_bytes

    def _cost(self, size: int) -> float:
        """The seconds for which a save holds up the next."""
        return min(self._duration(size), SLOW_SECONDS)

    def _measure(self, size: int, seconds: float) -> None:
        size += _FIXED_BYTES
        weight = min(1.0, _TYPICAL_BYTES / size)  # One huge save says little about the others.
        self._samples += 1
        smoothing = max(_SMOOTHING, 1 / (self._samples + 1))
        self._mean_bytes += smoothing * (size * weight - self._mean_bytes)
        self._mean_seconds += smoothing * (min(seconds * weight, SLOW_SECONDS) - self._mean_seconds)
