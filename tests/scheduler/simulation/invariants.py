"""What must hold after every step, and once the faults have stopped."""

from collections import Counter

from scheduler import State
from substrate.worker.lifecycle import Phase
from tests.scheduler.fakes.rescan import miscounts


class Invariants:
    def __init__(self, world):
        self.world = world
        self.require = world.require
        self.discarding = set()  # Actors whose users have asked for a rollback.
        self.dead_snapshots = set()
        self._written = False
        world.records.on_change = self._on_change
        world.on_release = self._on_release

    def _on_change(self, term, before, after):
        self._written = True
        self.require(term == self.world.records.term, "a deposed leader wrote")
        if before is None or after is None:
            return
        for counter in ("epoch", "incarnation", "generation", "rollbacks"):
            self.require(getattr(after, counter) >= getattr(before, counter), f"{after}'s {counter} fell")
        self.require(after.revision == before.revision + 1, f"{after} was written from a stale copy")
        self.require(before.state is not State.DELETING, f"{after} came back from Deleting")

    def _on_release(self, worker, box):
        """The sandbox stays alive until its snapshot is committed."""
        actor = self.world.records.actors.get(box.launch.activation_id.actor)
        if (
            actor is None
            or actor.state is State.DELETING
            or actor.id in self.discarding
            or not box.written_at
        ):
            return
        if worker.info.id not in self.world.records.workers or box.state.lost:
            return
        if box.launch.activation_id.epoch < actor.epoch:  # A leader fell between its commit and its release.
            self.require(box.state.held, f"a stale copy of {actor} was not paused")
        else:
            durable = self.world.store.get(actor.snapshot)
            self.require(durable == box.history, f"{actor} was ended with work that is not committed")

    def after_step(self):
        held = [
            activation_id.actor
            for worker in self.world.workers.values()
            for activation_id in worker.sandboxes
        ]
        if len(set(held)) < len(held):
            self._check_copies()
        if self._written:
            self._written = False
            self._check_records()

    def _check_copies(self):
        running = [
            activation_id.actor
            for worker in self.world.workers.values()
            for activation_id, box in worker.sandboxes.items()
            if (
                worker.may_run if box.starting else not (box.state.held or box.state.fenced or box.state.lost)
            )
        ]
        if len(set(running)) < len(running):
            [(id, copies)] = Counter(running).most_common(1)
            self.require(False, f"{copies} copies of {id} are running")

    def _check_records(self):
        records, held = self.world.records, []
        for actor in records.actors.values():
            for snapshot in actor.references():
                held.append(snapshot)
                if snapshot != actor.pending and snapshot not in self.world.store:
                    self.require(False, f"{actor} points at a snapshot that is not stored")
            if actor.state is not State.DELETING and (actor.state is State.SUSPENDED) == bool(actor.worker):
                self.require(False, f"{actor} is {actor.state} on {actor.worker}")
        references = dict(Counter(held))
        self.require(references == records.references, "reference counts differ from the records")
        self.dead_snapshots.update(records.released_ids)
        self.require(not self.dead_snapshots & references.keys(), "a released snapshot is referenced again")

    def check_sums(self, scheduler):
        wrong = miscounts(scheduler)
        self.require(not wrong, f"these differ from a rescan: {', '.join(wrong)}")

    def discrepancies(self, scheduler):
        """What is in between, leaked or miscounted at this moment."""
        actors = self.world.records.actors.values()
        found = [
            f"{a} is {a.state}"
            for a in actors
            if a.state not in (State.RUNNING, State.SUSPENDED) or a.pending
        ]
        recorded = {(actor.worker, actor.id, actor.epoch) for actor in actors if actor.worker}
        held = {
            (
                activation_id.worker,
                activation_id.actor,
                activation_id.epoch
                if box.state.phase is Phase.RUNNING and not box.state.lost
                else "in between",
            )
            for worker in self.world.workers.values()
            for activation_id, box in worker.sandboxes.items()
        }
        if recorded != held:
            found.append(f"the records and the workers differ on {sorted(map(str, recorded ^ held))}")
        stats = scheduler.stats()
        if stats.residents != len(recorded):
            found.append(f"{stats.residents} residents are counted for {len(recorded)} actors")
        if +Counter(stats.states) != Counter(actor.state for actor in actors):
            found.append(f"the counts by state are wrong: {stats.states}")
        return found
