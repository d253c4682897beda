from types import SimpleNamespace

from scheduler import ActivationId, Actor, State, Usage, WorkerInfo, WorkerView
from scheduler.views import ResidentView
from substrate.control.api.methods.views import show_actor, show_worker, why_stalled

INFO = WorkerInfo("id", "worker-0", "node", 7, "host:1", 4, 1000, max_residents=9)
OURS = ResidentView("1", "ours", "a", State.RUNNING, frozen=True, memory=10, clean=True)
THEIRS = ResidentView("2", "theirs", "b", State.RUNNING, frozen=False, memory=200, cpu=1.5)


def test_a_worker_sums_up_its_residents():
    view = WorkerView(INFO, [OURS, THEIRS], False, 210, True, 800, oldest_unsaved=3, waiting_for_save=1)
    worker = show_worker(view, None)
    assert (worker.running, worker.frozen, worker.memory_used, worker.memory_capacity) == (1, 1, 210, 800)
    assert (worker.oldest_unsaved, worker.waiting_for_save) == (3, 1)
    assert [each.unsaved for each in worker.residents] == [False, True]


def test_what_a_limited_token_sees_of_a_worker_does_not_depend_on_other_atespaces():
    alone = WorkerView(INFO, [OURS], False, 10, True, 1000, 1, 1, 1)
    shared = WorkerView(INFO, [OURS, THEIRS], False, 210, True, 800, 2, 1, 1, 3.0, 1, 1)
    seen = show_worker(shared, "ours")
    assert seen == show_worker(alone, "ours")
    assert (seen.frozen, seen.memory_used, seen.pid, seen.address) == (1, 10, 0, "")


def test_an_actor_shows_its_tier_and_whether_it_has_unsaved_work():
    def shown(usage=None, **fields):
        scheduler = SimpleNamespace(worker_info=lambda _: INFO, usage=lambda _: usage)
        actor = show_actor(Actor("1", "ours", "a", b"", 0, 0.0, **fields), scheduler)
        return actor.tier, actor.unsaved, actor.resident_memory

    resident = {"state": State.RUNNING, "worker": "id"}
    frozen = Usage(ActivationId("id", "1", 1), 10, 2.0, 0.0, frozen=True, clean=True)
    assert shown() == ("new", False, 0)
    assert shown(snapshot="s") == ("stored", False, 0)
    assert shown(**resident) == ("running", True, 0)
    assert shown(frozen, **resident) == ("frozen", False, 10)


def test_only_a_clean_resident_waits_for_the_save_of_another():
    def why(clean, waiting_for_save, **fields):
        view = WorkerView(INFO, [], False, 0, True, waiting_for_save=waiting_for_save)
        usage = Usage(ActivationId("id", "1", 1), 10, 2.0, 0.0, frozen=True, clean=clean)
        scheduler = SimpleNamespace(workers=lambda residents: [view], usage=lambda _: usage)
        return why_stalled(Actor("1", "ours", "a", b"", 0, 0.0, worker="id", **fields), scheduler)

    assert why(True, 1) == "it waits for worker worker-0 to save other unsaved work"
    assert why(False, 1) == why(True, 0) == "it waits for a slot on worker worker-0"
    assert why(False, 0, pending="s") == "it is being saved on worker worker-0"
