from collections import Counter
from random import Random

import pytest

from substrate.protocol.messages import Streams
from substrate.worker.run_queue import MOMENT_SECONDS, UNFROZEN_PER_SLOT, Runner, RunQueue, RunState


class Worker:
    """Drives a queue as the dispatcher does. `work` holds the CPU seconds that each actor still needs."""

    def __init__(self, slots, admit=lambda _: True):
        self.clean, self.saves, self.dirty_for = set(), 0, Counter()
        self.queue = RunQueue(slots, 1.0, admit, lambda runner: runner not in self.clean)
        self.now = 100.0
        self.work, self.timers, self.ran, self.thaws, self.awake = {}, set(), Counter(), Counter(), set()

    def add(self, work=0.0, atespace="a", timers=False, **options):
        runner = Runner(None, atespace, active_at=self.now, **options)
        self.work[runner] = work
        self.timers |= {runner} if timers or work else set()
        self.queue.release(runner, self.now)
        self.plan()
        return runner

    def send(self, runner, streams=Streams.CONNECTION):
        self.queue.on_streams(runner, streams, self.now)
        self.queue.on_data(runner, self.now)
        self.plan()

    def save(self, runner):
        if runner not in self.clean:
            self.queue.hold(runner, self.now)
            self.clean.add(runner)
            self.saves += 1
            self.queue.release(runner, self.now)
            self.plan()

    def run_with_saves(self, minutes):
        """Each second, the runner that has been dirty longest is saved, if that is for a minute."""
        for _ in range(60 * minutes):
            self.run(1)
            self.dirty_for.update(each for each in self.work if each not in self.clean)
            ((runner, seconds),) = self.dirty_for.most_common(1)
            if seconds >= 60:
                del self.dirty_for[runner]
                self.save(runner)

    def plan(self):
        for runner in self.queue.plan(self.now):
            is_awake = runner.run_state in (RunState.RUNNING, RunState.UNFROZEN)
            self.thaws[runner] += is_awake and runner not in self.awake
            (self.awake.add if is_awake else self.awake.discard)(runner)
        self.clean -= {each for each in self.clean if each.run_state is RunState.READY} | self.awake
        assert len(self.queue.running) <= self.queue.slots
        assert len(self.queue.unfrozen) <= UNFROZEN_PER_SLOT * self.queue.slots
        assert self.awake == {*self.queue.running, *self.queue.unfrozen}
        assert not self.queue.waiting or len(self.queue.running) == self.queue.slots

    def run(self, seconds):
        for _ in range(round(seconds / MOMENT_SECONDS)):
            self.now += MOMENT_SECONDS
            for runner in (*self.queue.running, *self.queue.unfrozen):
                used = min(self.work[runner], MOMENT_SECONDS)
                self.work[runner] -= used
                self.ran[runner] += used
                if self.queue.needs_probe(runner, self.now):
                    self.queue.on_status(runner, runner in self.timers, False, self.now)
                if runner.run_state in (RunState.RUNNING, RunState.UNFROZEN):
                    self.queue.on_sample(runner, used, used > 0, self.now)
            self.plan()


def test_a_quiet_server_is_frozen_for_good_and_thawed_by_data():
    worker = Worker(4)
    server = worker.add()
    worker.run(0.9)
    assert server.run_state is RunState.RUNNING
    worker.run(60)
    assert server.run_state is RunState.AWAITING_DATA and worker.thaws[server] == 1
    worker.send(server)
    assert server.run_state is RunState.RUNNING


def test_an_open_connection_does_not_prevent_a_freeze_but_earns_timer_thaws():
    worker = Worker(4)
    worker.send(server := worker.add())
    worker.run(10)
    assert 20 < worker.thaws[server] < 60


def test_an_actor_with_timers_is_not_frozen_while_slots_are_free():
    worker = Worker(2)
    sleeper = worker.add(timers=True)
    worker.run(30)
    assert sleeper.run_state is RunState.RUNNING and worker.thaws[sleeper] == 1


def test_many_sleepers_each_get_thaws_at_a_bounded_rate():
    worker = Worker(4)
    sleepers = [worker.add(timers=True) for _ in range(200)]
    worker.run(30)
    worker.thaws.clear()
    worker.run(30)
    assert min(worker.thaws[each] for each in sleepers) >= 2 and worker.thaws.total() < 30 * 30


def test_a_request_goes_ahead_of_any_amount_of_batch_work():
    worker = Worker(2)
    server = worker.add()
    for _ in range(50):
        worker.add(1e9)
    worker.run(30)
    for _ in range(20):
        worker.send(server)
        assert server.run_state is RunState.RUNNING
        worker.queue.on_streams(server, Streams.NONE, worker.now)
        worker.run(1.34)


def test_batch_work_is_shared_by_atespace_and_then_by_cpu_request():
    worker = Worker(1)
    lone, light, heavy = worker.add(1e9, "b"), worker.add(1e9), worker.add(1e9, weight=3)
    worker.run(300)
    assert worker.ran[lone] == pytest.approx(150, rel=0.15)
    assert worker.ran[heavy] > 2 * worker.ran[light]


def test_much_batch_work_takes_turns_in_groups_so_that_few_need_saving():
    worker = Worker(2)
    jobs = [worker.add(1e9) for _ in range(60)]
    worker.run_with_saves(2)
    worker.saves, before = 0, worker.ran.copy()
    worker.run_with_saves(8)
    assert worker.saves < 60 * 8 / 3
    assert worker.ran.total() - before.total() == pytest.approx(2 * 60 * 8, rel=0.02)
    assert all(worker.ran[job] > before[job] for job in jobs)


def test_a_crowd_of_new_jobs_finishes_in_groups_and_not_all_at_the_end():
    worker = Worker(2)
    jobs = [worker.add(5) for _ in range(60)]
    worker.run(75)
    assert sum(not worker.work[job] for job in jobs) >= 16
    assert all(worker.ran[job] for job in jobs)
    worker.run(130)
    assert not any(worker.work.values())


@pytest.mark.parametrize("kind", [{"priority": 5}, {"atespace": "b"}])
def test_new_jobs_do_not_wait_for_places_that_a_lower_priority_or_another_atespace_holds(kind):
    worker = Worker(1)
    for _ in range(4):
        worker.add(1e9)
    worker.run(5)
    jobs = [worker.add(2, **kind) for _ in range(8)]
    worker.run(40)
    assert not any(worker.work[job] for job in jobs)


def test_only_an_actors_first_burst_of_work_waits_for_a_place():
    worker = Worker(1)
    for _ in range(4):
        worker.add(1e9)
    poller = worker.add(0.7)
    worker.run(25)
    for _ in range(4):
        assert not worker.work[poller]
        worker.work[poller] = 0.7
        worker.run(5)


def test_a_job_that_looked_idle_does_not_pass_the_deferred_by_way_of_a_timer_thaw():
    worker = Worker(1)
    for _ in range(10):
        worker.add(1e9)
    worker.run(10)
    (job,) = worker.queue.running
    worker.queue.on_sample(job, 0, False, worker.now + MOMENT_SECONDS)
    assert job.idle
    worker.queue.hold(job, worker.now)
    worker.queue.on_seen_working(job)
    worker.clean.add(job)
    worker.queue.release(job, worker.now)
    assert job.run_state is RunState.DEFERRED


def test_a_command_joins_the_rotation_however_full_that_is():
    worker = Worker(1)
    for _ in range(20):
        worker.add(1e9)
    worker.run(12)
    worker.send(command := worker.add(1), Streams.CALL)
    worker.run(5)
    assert not worker.work[command]


def test_saved_batch_work_does_not_wait_behind_a_lower_priority_another_atespace_or_for_a_request():
    worker = Worker(1)
    crowd = [worker.add(1e9) for _ in range(20)]
    urgent, foreign = worker.add(1e9, priority=1), worker.add(1e9, "b")
    worker.run(10)
    for runner in (crowd[0], urgent, foreign):
        worker.save(runner)
    assert crowd[0].run_state is RunState.DEFERRED
    assert RunState.DEFERRED not in (urgent.run_state, foreign.run_state)
    worker.send(crowd[0])
    worker.run(0.2)
    assert crowd[0] not in worker.clean


def test_saved_batch_work_is_not_starved_by_work_that_is_never_saved():
    worker = Worker(1)
    job, *_ = (worker.add(1e9) for _ in range(10))
    worker.run(120)  # All have joined the rotation.
    worker.save(job)
    ran = worker.ran[job]
    worker.run(25)
    assert worker.ran[job] > ran


def test_a_higher_priority_runs_first_within_its_atespace_and_starves_nobody():
    worker = Worker(1)
    low, high, other = worker.add(1e9), worker.add(1e9, priority=5), worker.add(1e9, "b", priority=-5)
    worker.run(300)
    assert worker.ran[high] > 2 * worker.ran[low] > 10
    assert worker.ran[other] > 120


def test_a_newcomer_does_not_take_the_slot_for_as_long_as_another_has_run():
    worker = Worker(1)
    old = worker.add(1e9)
    worker.run(500)
    worker.add(1e9)
    worker.run(20)
    assert worker.ran[old] > 507


def test_steady_traffic_does_not_buy_batch_work_the_slot():
    worker = Worker(1)
    polled, others = worker.add(1e9), [worker.add(1e9) for _ in range(3)]
    for _ in range(3000):
        worker.send(polled, Streams.CALL)
        worker.run(0.04)
    assert min(worker.ran[each] for each in others) > worker.ran[polled] / 2


def test_a_flood_of_requests_does_not_starve_batch_work():
    worker = Worker(1)
    job, servers = worker.add(1e9), [worker.add() for _ in range(20)]
    for _ in range(500):
        for server in servers:
            worker.send(server)
        worker.run(0.04)
    assert worker.ran[job] > 2


def test_an_idle_call_gives_up_its_slot_and_stays_unfrozen_for_its_timeout():
    worker = Worker(1)
    worker.send(waiting := worker.add(), Streams.CALL)
    job = worker.add(1e9)
    worker.run(5)
    assert (waiting.run_state, job.run_state) == (RunState.UNFROZEN, RunState.RUNNING)


def test_an_actor_that_is_not_admitted_waits_until_it_is():
    admitted = []
    worker = Worker(1, lambda runner: runner in admitted)
    runner = worker.add()
    worker.run(5)
    assert runner.run_state is RunState.BLOCKED
    admitted.append(runner)
    worker.queue.unblock(runner, worker.now)
    worker.plan()
    assert runner.run_state is RunState.RUNNING


@pytest.mark.parametrize("seed", range(20))
def test_no_work_is_stranded(seed):
    random = Random(seed)
    worker = Worker(random.randint(1, 4))
    runners = [
        worker.add(atespace=random.choice("ab"), timers=random.random() < 0.3, priority=random.randint(0, 1))
        for _ in range(random.randint(1, 30))
    ]
    for _ in range(400):
        runner = random.choice(runners)
        match random.randrange(6):
            case 0 if runner.run_state is not RunState.UNQUEUED:
                worker.queue.hold(runner, worker.now)
            case 1 | 2 if runner.run_state is RunState.UNQUEUED:
                worker.queue.release(runner, worker.now)
            case 3 if runner in worker.timers or runner.streams is not Streams.NONE:
                worker.work[runner] += random.expovariate(10)
                worker.timers.add(runner)
                worker.send(runner, runner.streams)
            case 4:
                worker.work[runner] += random.expovariate(10)
                worker.send(runner, random.choice(list(Streams)))
            case 5 if runner in worker.timers:
                worker.work[runner] += random.expovariate(10)  # A timer of its own has fired.
        worker.plan()
        worker.run(random.choice([0, 0.02, 0.1]))
    for runner in runners:
        if runner.run_state is RunState.UNQUEUED:
            worker.queue.release(runner, worker.now)
    worker.run(60)
    assert not any(worker.work.values())


def test_on_a_crowded_worker_an_idle_server_is_frozen_at_once_and_looked_at_again():
    worker = Worker(1)
    first, second = worker.add(), worker.add()
    worker.run(5)
    for server in (first, second):
        worker.send(server)
        worker.queue.on_streams(server, Streams.NONE, worker.now)
        worker.run(0.02)
    assert first.run_state is second.run_state is RunState.AWAITING_TIMER
    worker.work[second] = 0.5  # What it does after its reply.
    worker.run(3)
    assert not worker.work[second] and second.run_state is RunState.AWAITING_DATA
