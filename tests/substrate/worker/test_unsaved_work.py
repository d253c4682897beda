from random import Random

import pytest

from substrate.worker.unsaved_work import STUCK_SECONDS, UnsavedWork

SIZE, INTERVAL, TICK = 80 << 20, 60, 0.05


class Worker:
    """Saves one actor at a time, each in `seconds`. One in `stuck` never ends, and one in `broken` fails."""

    def __init__(self, seconds):
        self.unsaved, self.seconds, self.now = UnsavedWork(INTERVAL, 2), seconds, 0.0
        self.stuck, self.broken = set(), set()
        self.dirty_since, self.queue, self.done = {}, [], 0.0
        self.ages, self.requests = [], []

    def use(self, key, **options):
        if admitted := self.unsaved.admit(key, SIZE, self.now, **options):
            self.dirty_since.setdefault(key, self.now)
        return admitted

    def run(self, seconds):
        for _ in range(round(seconds / TICK)):
            self.now += TICK
            self.done = self.done + TICK if self.queue else 0.0
            while self.queue and self.done >= self.seconds:
                self.done -= self.seconds
                if (key := self.queue.pop(0)) in self.broken:
                    self.unsaved.fail(key, self.now)
                else:
                    self.unsaved.capture(key)
                    self.unsaved.commit(key, self.now)
                    self.ages.append(self.now - self.dirty_since.pop(key))
            self.unsaved.review(self.now)
            self.dirty_since |= dict.fromkeys(self.unsaved.admit_waiting(self.now), self.now)
            for key in self.unsaved.saves_to_request(self.now):
                self.requests.append((self.now, key))
                self.unsaved.begin(key, self.now)
                self.queue += [key] * (key not in self.stuck)


def test_a_save_that_writes_nothing_neither_admits_a_resident_nor_ends_its_admission():
    unsaved = UnsavedWork(INTERVAL, 2)
    assert unsaved.admit("ready", SIZE, 0)
    for key in ("ready", "asleep"):
        unsaved.renew(key, 50)
        unsaved.commit(key, 50)
    assert (unsaved.is_dirty("ready"), unsaved.is_dirty("asleep"), unsaved.oldest(60)) == (True, False, 10)


def test_one_actor_is_saved_once_just_within_the_interval():
    worker = Worker(0.1)
    worker.use("a")
    worker.run(200)
    assert len(worker.ages) == 1 and 55 < worker.ages[0] <= INTERVAL and not worker.unsaved


def test_saves_that_fall_due_together_are_spread_out():
    worker = Worker(0.1)
    assert all(worker.use(key) for key in range(100))
    worker.run(INTERVAL)
    assert len(worker.ages) == 100 and worker.requests[-1][0] - worker.requests[0][0] > INTERVAL / 3


@pytest.mark.parametrize("seconds", [0.25, 1])
def test_overload_makes_callers_wait_and_keeps_the_bound(seconds):
    worker, random = Worker(seconds), Random(1)
    for second in range(400):
        if second == 250:  # By now it has measured its saves.
            worker.ages.clear()
        for _ in range(100 if worker.unsaved.waiting < 50 else 0):
            worker.use(random.randrange(2000))
        worker.run(1)
    assert max(worker.ages) <= INTERVAL and worker.unsaved.oldest(worker.now) <= INTERVAL
    assert len(worker.ages) > 0.9 * 150 / seconds


def test_a_caller_waits_for_one_save_and_not_behind_timers():
    worker = Worker(0.25)
    for key in range(1000):
        worker.use(key, urgent=False)
    worker.run(30)
    assert not worker.use("caller")
    worker.run(1)
    assert "caller" in worker.dirty_since


def test_stuck_and_failing_saves_hold_up_nobody():
    worker = Worker(0.1)
    worker.stuck, worker.broken = {0, 1}, set(range(2, 12))
    for key in range(50):
        worker.use(key)
    worker.run(INTERVAL + 10)
    assert len(worker.ages) == 38
    worker.requests.clear()
    worker.run(5 * INTERVAL)
    assert 5 <= sum(key == 2 for _, key in worker.requests) <= 10
    assert worker.unsaved.oldest(worker.now) > 5 * INTERVAL and worker.use("new")


def test_callers_do_not_wait_for_ever_for_a_store_that_hangs():
    worker = Worker(0.1)
    worker.stuck = set(range(1000))
    assert sum(worker.use(key) for key in range(1000)) < 1000
    worker.run(4 * STUCK_SECONDS)
    assert len(worker.dirty_since) == 1000


def test_large_saves_are_not_taken_for_stuck_and_begin_early_enough():
    unsaved, asked = UnsavedWork(INTERVAL, 2), []
    unsaved.admit("alone", 8 << 30, 0)
    unsaved.review(40)
    assert unsaved.saves_to_request(40) == ["alone"]

    unsaved = UnsavedWork(INTERVAL, 2)
    assert sum(unsaved.admit(key, 2 << 30, 0) for key in range(400)) < 20
    for now in range(30):
        unsaved.review(now)
        for key in unsaved.saves_to_request(now):
            unsaved.begin(key, now)
            asked.append(key)
        assert not unsaved.admit_waiting(now)
    assert asked


def test_a_slow_leader_keeps_callers_waiting_and_a_python_call_does_not():
    for in_call in (False, True):
        unsaved = UnsavedWork(INTERVAL, 2, lambda _, in_call=in_call: in_call)
        assert sum(unsaved.admit(key, SIZE, 0) for key in range(400)) < 400
        for now in range(20):
            unsaved.review(now)
            unsaved.saves_to_request(now)
        assert bool(unsaved.admit_waiting(20)) == in_call


def test_a_request_that_the_leader_ignores_is_repeated():
    unsaved = UnsavedWork(INTERVAL, 2)
    unsaved.admit("a", SIZE, 0)
    asked = []
    for now in range(80):
        unsaved.review(now)
        asked += unsaved.saves_to_request(now)
    assert 3 <= len(asked) <= 5
