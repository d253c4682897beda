"""Seeded walks through the lifecycle table."""

import functools
from random import Random

import pytest

from scheduler import Actor, NotFound, Saved, State
from scheduler import lifecycle as lc
from scheduler.actor import Timer
from scheduler.records import codec


def any_step(random, actor, now):
    epoch = actor.epoch - (random.random() < 0.2)
    flip = functools.partial(random.choice, [True, False])
    kept = random.choice([c.snapshot for c in actor.checkpoints] or ["unknown"])
    steps = [
        lc.Place("w", "n", flip()),
        lc.Start(epoch, flip(), flip()),
        lc.FailStart(epoch, random.choice(["failed", "lost"])),
        lc.BeginSave(epoch, f"s{now}", flip()),
        lc.Commit(epoch, Saved(flip(), frozenset("x"), flip(), 1, 2, 3)),
        lc.CommitFiles(epoch, Saved(flip(), frozenset(), flip(), 1, 2, 3)),
        lc.AbortSave(epoch, "cause", flip()),
        lc.Lose(epoch, "lost", flip()),
        lc.WentBack(actor.epoch + random.choice([-1, 0, 2]), "lost"),
        lc.Pause(),
        lc.ScheduleWake(),
        lc.Postpone(30),
        lc.Defer("later"),
        lc.Serve(),
        lc.SetExpiry(now + 5, flip()),
        lc.SetAlarm(now + 5),
        lc.Keep(("k",)),
        lc.Drop(kept),
        lc.Rollback(kept, flip()),
        lc.Reboot(b"new", 1, (), flip()),
        lc.Update(annotations={"k": random.choice(["", "v"])}),
    ]
    return lc.Delete() if random.random() < 0.004 else random.choice(steps)


def walk(seed):
    random, actor = Random(seed), Actor("id", "space", "name", b"spec", 1, 0.0)
    for now in map(float, range(1, 300)):
        event = any_step(random, actor, now)
        try:
            after = lc.step(actor, event, now)
        except (lc.IllegalStep, NotFound):
            continue
        yield actor, event, after, now
        actor = after


def test_the_walks_reach_every_rule():
    reached = {(before.state, type(event)) for seed in range(300) for before, event, _, _ in walk(seed)}
    assert reached >= lc.RULES.keys()


@pytest.mark.parametrize("seed", range(30))
def test_every_step_keeps_the_invariants(seed):
    for before, event, after, now in walk(seed):
        if isinstance(event, lc.ActivationStep) and event.epoch != before.epoch:
            assert after is before
        if isinstance(event, lc.WentBack) and event.epoch > before.epoch - before.wake_failed:
            assert (after.epoch, after.rollbacks) == (event.epoch, before.rollbacks + 1)
        else:
            assert after.epoch == before.epoch + isinstance(event, lc.Place)
        if before.state is State.DELETING:
            assert after == before
        elif after.state is not State.DELETING:
            assert (after.worker is None) == (after.state is State.SUSPENDED)
        if after.snapshot != before.snapshot and not isinstance(event, lc.Rollback):
            assert isinstance(event, lc.Commit | lc.CommitFiles)
            assert (after.snapshot, after.generation) == (before.pending, before.generation + 1)
        if before.state in (State.RUNNING, State.SUSPENDING) and after.state is State.SUSPENDED:
            assert (after.incarnation == before.incarnation) == isinstance(event, lc.Commit)
            assert (after.rollbacks > before.rollbacks) == isinstance(event, lc.Lose)
        assert set(after.references()) - set(before.references()) <= {getattr(event, "snapshot", None)}
        assert after.checkpoint_annotations.keys() <= {kept.snapshot for kept in after.checkpoints}
        assert after.last_whole in (None, *(kept.snapshot for kept in after.checkpoints))
        if isinstance(event, lc.CommitFiles) and before.snapshot and not before.boot:
            assert before.snapshot in after.references(), "a snapshot with RAM was given up for one without"
        assert {at for at in before.alarms if at > now} <= set(after.alarms)
        if after.explicitly_suspended:
            assert Timer.SCHEDULED_WAKE.of(after) is Timer.TIMER_WAKE.of(after) is None
        elif after.state is State.SUSPENDED and after.needs_timer_wakes and after.snapshot:
            assert Timer.SCHEDULED_WAKE.of(after) or Timer.TIMER_WAKE.of(after), "stranded"
        if after is not before and isinstance(
            event, lc.FailStart | lc.Defer | lc.Start | lc.Lose | lc.WentBack
        ):
            is_loss = after.rollbacks > before.rollbacks
            assert after.wake_failed == (not is_loss and not isinstance(event, lc.Start))
        assert codec.decode(after.id, codec.encode(after), *codec.blobs(after)) == after
