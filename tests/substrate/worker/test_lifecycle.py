from random import Random

import pytest

from substrate.worker.lifecycle import (
    RULES,
    AbortSave,
    BeginCapture,
    Effect,
    Fence,
    FinishCapture,
    FinishResume,
    FinishSave,
    Freeze,
    IllegalStep,
    InterruptSave,
    Kill,
    Lose,
    Phase,
    Proceed,
    Release,
    SkipSave,
    Start,
    State,
    Thaw,
    Unfence,
    step,
)

CAPTURED = (BeginCapture(), FinishCapture(hold=False))
SAVED = (BeginCapture(), FinishCapture(hold=True), FinishSave("s"))
EVENTS = [
    Start(), *SAVED, FinishCapture(hold=False), FinishCapture(hold=True, files_only=True), SkipSave("s"),
    AbortSave(), Proceed(True), Proceed(False), FinishResume(), Freeze(), Thaw(), Fence(), Unfence(),
    Release(True), Release(False), Lose("lost"), Kill("killed"), InterruptSave("interrupted"),
    SkipSave("s", hold=False),
]  # fmt: skip


def run(*events):
    state, effects = State(), []
    for event in (Start(), *events):
        state, more = step(state, event)
        effects = [] if isinstance(event, Start) else [*effects, *more]
    return state, effects


def test_a_sandbox_runs_on_while_its_checkpoint_is_stored():
    state, effects = run(*CAPTURED, Thaw())
    assert state.phase is Phase.STORING and state.takes_frames
    assert effects[-3:] == [Effect.CONTINUE, Effect.RESUME, Effect.FLUSH_FRAMES]


def test_it_is_clean_only_if_it_has_not_run_since_a_whole_snapshot_that_was_committed():
    assert run(*CAPTURED, FinishSave("s"), Proceed(True))[0].clean
    assert not run(*CAPTURED, FinishSave("s"), Proceed(False))[0].clean
    assert not run(*CAPTURED, Thaw(), FinishResume(), Freeze(), FinishSave("s"), Proceed(True))[0].clean
    assert not run(*SAVED, Proceed(True), Thaw())[0].clean
    files = FinishCapture(hold=True, files_only=True)
    assert not run(BeginCapture(), files, FinishSave("s"), Proceed(True))[0].clean


def test_a_clean_sandbox_is_released_with_no_capture_and_keeps_its_cache_entry():
    before = run(*SAVED, Proceed(True))[1]
    effects = run(*SAVED, Proceed(True), SkipSave("t"), Release(True))[1]
    assert effects[len(before) :] == [Effect.DESTROY, Effect.ADOPT_SNAPSHOT]
    assert run(*SAVED, Proceed(True), SkipSave("t"), Proceed(False))[0].clean


def test_a_clean_sandbox_may_run_during_a_checkpoint_and_is_then_dirty():
    skipped = (*SAVED, Proceed(True), SkipSave("t", hold=False))
    assert run(*skipped, Proceed(True))[0].clean
    assert run(*skipped, Thaw())[0].takes_frames
    assert not run(*skipped, Thaw(), FinishResume(), Freeze(), Proceed(True))[0].clean


def test_a_sandbox_is_not_stopped_half_way_through_resuming():
    assert run(*CAPTURED, Thaw(), Freeze())[1][-1] is Effect.FLUSH_FRAMES
    assert run(*CAPTURED, Thaw(), Freeze(), FinishResume())[1][-1] is Effect.STOP


@pytest.mark.parametrize("ending", [Proceed, Release])
def test_only_a_committed_snapshot_is_adopted(ending):
    assert run(*SAVED, ending(True))[1][-1] is Effect.ADOPT_SNAPSHOT
    assert run(*SAVED, ending(False))[1][-1] is Effect.DISCARD_SNAPSHOT


def test_a_loss_is_reported_at_once_except_during_a_save():
    assert run(Lose("first"), Lose("second")) == (State(Phase.RUNNING, lost="first"), [Effect.REPORT_LOSS])
    assert run(*SAVED, Lose("x"), Release(True))[1][-2:] == [Effect.DESTROY, Effect.ADOPT_SNAPSHOT]
    assert run(BeginCapture(), Lose("x"), AbortSave())[1] == [Effect.FLUSH_FRAMES, Effect.ABANDON_SAVE]


def test_a_sandbox_that_is_lost_while_it_runs_on_during_its_upload_is_killed():
    assert run(*CAPTURED, Thaw(), FinishResume(), Lose("x"))[1][-1] is Effect.KILL


def test_a_release_interrupts_only_a_save_that_is_under_way():
    assert run(BeginCapture(), InterruptSave("x"))[1][-1] is Effect.KILL
    assert Effect.KILL not in run(InterruptSave("x"))[1] + run(*SAVED, InterruptSave("x"))[1]


def test_nothing_runs_while_it_is_fenced():
    assert run(Fence(), Unfence())[1] == [Effect.STOP, Effect.CONTINUE, Effect.FLUSH_FRAMES]
    assert run(Freeze(), Fence(), Unfence())[1] == run(Freeze(), Fence(), Thaw())[1] == [Effect.STOP]
    assert run(BeginCapture(), Fence(), FinishCapture(hold=False), Thaw())[1][-1] is Effect.STOP


@pytest.mark.parametrize(
    "events",
    [[Start()], [FinishSave("s")], [*SAVED, BeginCapture()], [*SAVED, Thaw()], [SkipSave("s")]],
    ids=str,
)
def test_a_step_that_the_table_lacks_is_an_error(events):
    with pytest.raises(IllegalStep):
        run(*events)


def test_random_histories_keep_the_invariants_and_reach_every_rule():
    reached = set()
    for seed in range(900):
        random, state, history, stopped, ran = Random(seed), State(), [], False, True
        for _ in range(30):
            legal = [event for event in EVENTS if (state.phase, type(event)) in RULES]
            legal = [e for e in legal if not (isinstance(e, Thaw) and state.held)]
            legal = [e for e in legal if state.clean or not isinstance(e, SkipSave)]
            [event] = random.choices(legal, [0.1 if isinstance(e, Release | Lose) else 1 for e in legal])
            reached.add((state.phase, type(event)))
            before, (state, effects) = state, step(state, event)
            history += effects
            stopped = Effect.STOP in effects or (stopped and Effect.CONTINUE not in effects)
            ran = Effect.RESUME in effects or (ran and event not in (*CAPTURED[1:], SAVED[1]))
            why = f"seed {seed}: {before} took {event}"

            assert before.has_sandbox or isinstance(event, Start) or not effects, why
            assert before.lost in ("", state.lost), why
            assert history.count(Effect.DESTROY) == (state.phase is Phase.RELEASED), why
            assert history.count(Effect.REPORT_LOSS) <= 1, why
            was_saving = before.phase in (Phase.CAPTURING, Phase.STORING, Phase.SAVED)
            assert not (was_saving and Effect.REPORT_LOSS in effects), why
            resolved = Effect.ADOPT_SNAPSHOT in effects or Effect.DISCARD_SNAPSHOT in effects
            assert resolved == (before.phase is Phase.SAVED and state.phase is not Phase.SAVED), why
            if state.is_usable:
                assert state.is_stopped == stopped, why
                assert not (state.clean and ran), why
                assert not (state.takes_frames and (stopped or state.phase is Phase.CAPTURING)), why
                assert not (state.held and state.phase is not Phase.CAPTURING and not state.paused), why
    assert reached == RULES.keys()
