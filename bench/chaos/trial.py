"""One fault at one step of one operation, and the checks that follow it."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

import substrate
from bench.chaos.connections import Connections
from bench.chaos.edits import Edits
from bench.chaos.faults import FAULTS
from bench.chaos.history import Violation
from bench.chaos.lines import PROLOGUE
from bench.chaos.rig import BaseRig, Router, is_alive, python_processes_of, sandboxes_of, spares_of
from bench.chaos.scene import Scene
from bench.chaos.subject import PATIENCE_SECONDS, SUBJECTS, Subject, retry
from substrate.model.specs import WORKSPACE
from substrate.proto import control_pb2 as pb
from substrate.worker.sandbox.gvisor.precreated import MAX_PRECREATED

# The tripwires that each operation passes, in order.
STEPS = {
    "suspend": (
        *("before-save", "before-checkpoint", "after-checkpoint", "after-put"),
        *("after-upload", "after-save", "before-release"),
    ),
    "resume": ("before-start", "after-checkout", "after-restore", "after-start"),
    "fork": ("after-checkpoint", "after-save", "before-proceed", "before-insert", "after-insert"),
    "delete": ("before-terminate", "before-release", "before-remove"),
    "collect": ("before-forget", "after-forget", "before-erase", "after-erase"),
}
ACTORS = 3  # With a fork's child, they fill the workers.


@dataclass(frozen=True)
class Outcome:
    acknowledged: bool  # The operation succeeded in spite of the fault.
    rollbacks: int
    kept: int  # Connections and model calls that outlived the fault.
    reset: int  # Those that it ended, as it may.
    recovery: float  # Seconds from the fault until every actor had answered again.


class Trials:
    def __init__(self, rig: BaseRig, sandbox_class: str = "gvisor") -> None:
        self._rig, self._client, self._class = rig, rig.client, sandbox_class
        self._charged: dict[str, range] = {}
        self.subjects = [self._create(f"actor-{number}") for number in range(ACTORS)]
        self._visit_all()
        for each in self.subjects:  # So that the first fault has something acknowledged to lose.
            each.suspend()
        self._visit_all()

    def run(self, fault: str, operation: str, step: str, number: int = 0, connect: bool = False) -> Outcome:
        """Raises `Violation`. `number` chooses the actor. With `connect`, gVisor actors use the network."""
        subject, *others = self.subjects[number % ACTORS :] + self.subjects[: number % ACTORS]
        holder = others[0] if operation == "delete" else subject
        subject.visit()
        worker = self._worker_of(subject)
        rollbacks = {each: each.history.rollbacks for each in self.subjects}
        routers, has_network = self._routers(), connect and self._class == "gvisor"

        with ExitStack() as cleanup:
            edits = cleanup.enter_context(Edits(self._rig, routers, others[1].actor if has_network else None))
            connections = cleanup.enter_context(Connections(self._rig, routers, self._charged))
            if has_network:
                connections.open(holder.actor, self._worker_of(holder))
            operate = self._prepare(operation, subject, worker.name)
            family = self._rig.processes()

            with ThreadPoolExecutor(ACTORS + 1) as threads, self._rig.tripwire(step) as reached:
                operating = threads.submit(_succeeds, operate)
                with reached() as held:
                    scene = Scene(self._rig, worker, [subject, *others], operating, edits, number)
                    with FAULTS[fault].strike(scene):
                        held.close()
                        connections.use(answer_call=number % 2 == 1)
                        scene.meanwhile += [threads.submit(edits.make_and_try)]
                        scene.meanwhile += [threads.submit(each.visit, each is others[0]) for each in others]
                acknowledged = operating.result(PATIENCE_SECONDS)
                for each_one in scene.meanwhile:
                    each_one.result()
            if operation == "delete":
                self._replace_deleted(subject, acknowledged)
                del rollbacks[subject]
            self._visit_all()
            recovery = time.monotonic() - scene.struck_at

            if fault.endswith(
                "-store"
            ):  # Before the next suspend replaces a snapshot that was never written.
                self.require_sound_store()
            kept, reset = connections.judge(scene, holder.history.rollbacks > rollbacks[holder])
        self._await_workers()
        edits.require_in_force(self._routers())

        self._remove_children()
        retry(subject.suspend if subject in self.subjects else lambda: True, "it can be suspended")
        self._visit_all()
        losers = [each for each, before in rollbacks.items() if each.history.rollbacks > before]
        if losers and FAULTS[fault].lossless:
            raise Violation(f"{losers[0].actor.name} lost unsaved work: {losers[0].actor.events()}")
        for each in losers:
            _require_announced(each)
        self._require_tidy(family)
        return Outcome(acknowledged, len(losers), kept, reset, recovery)

    def recover(self) -> None:
        """After a fault that was not one of `run`'s."""
        self._await_workers()
        self._visit_all()

    def finish(self) -> None:
        """Every actor comes back from the store alone, and once they are deleted no pack is left of them."""
        for each in self.subjects:
            retry(each.suspend, "it can be suspended")
        self.require_sound_store()
        self._visit_all()
        for each in self.subjects:
            each.actor.delete()
        self._collect()
        if left := self._rig.store.packs() - self._rig.packs_at_start:
            raise Violation(f"{len(left)} packs outlived every actor, such as {min(left)}")

    def require_sound_store(self) -> None:
        for result in self._rig.call("Check", pb.CheckRequest(read_data=True)):
            if result.HasField("damage"):
                raise Violation(f"the store is damaged: {result.damage.affects}: {result.damage.problem}")

    def _create(self, name: str) -> Subject:
        subject = SUBJECTS[self._class].create(self._client, name, PROLOGUE)
        if self._class == "gvisor":
            Connections.prepare(self._rig, subject.actor)
        return subject

    def _routers(self) -> list[Router]:
        return retry(self._rig.routers, "every server and proxy is back, and no other is left")

    def _worker_of(self, subject: Subject) -> pb.Worker:
        def find() -> list[pb.Worker]:
            name = subject.actor.info().worker or subject.call(subject.actor.resume).worker
            return [each for each in self._client.workers() if each.name == name]

        return retry(find, f"{subject.actor.name} is on a worker")[0]

    def _prepare(self, operation: str, subject: Subject, worker: str) -> Callable[[], object]:
        match operation:
            case "suspend":
                return subject.suspend
            case "resume":
                subject.suspend()
                return lambda: subject.call(lambda: subject.actor.resume(worker=worker))
            case "fork":
                return lambda: self.subjects.append(subject.fork())
            case "delete":
                return subject.actor.delete

        def leave_garbage_and_collect() -> None:
            child = subject.fork()
            child.visit()
            child.suspend()
            child.actor.delete()
            self._collect()

        return leave_garbage_and_collect

    def _collect(self) -> None:
        collected = self._rig.call("Collect", pb.CollectRequest())
        if collected.refused:
            raise Violation(f"collection has stopped: {collected.refused}")

    def _visit_all(self) -> None:
        with ThreadPoolExecutor(ACTORS + 1) as threads:
            list(threads.map(Subject.visit, self.subjects))

    def _replace_deleted(self, subject: Subject, acknowledged: bool) -> None:
        """A delete that was recorded is finished with no second call."""

        def is_gone() -> bool:
            try:
                state = subject.actor.info().state
            except substrate.NotFound:
                return True
            if acknowledged:
                raise Violation(f"{subject.actor.name} is {state} after it was deleted")
            return False

        retry(is_gone, "the delete is finished")
        fresh = retry(lambda: self._create(subject.actor.name), "its name is free")
        self.subjects[self.subjects.index(subject)] = fresh

    def _remove_children(self) -> None:
        """A fork whose answer was lost may have made one too."""
        del self.subjects[ACTORS:]
        for actor in retry(self._client.actors, "the actors are listed"):
            if all(actor != each.actor for each in self.subjects):
                actor.delete()

    def _await_workers(self) -> None:
        def all_are_back() -> bool:
            workers = self._client.workers()
            return len(workers) == self._rig.workers and all(psutil.pid_exists(each.pid) for each in workers)

        retry(all_are_back, "every worker is back")

    def _require_tidy(self, earlier: list[psutil.Process]) -> None:
        def nothing_is_in_between() -> bool:
            infos = [actor.info() for actor in self._client.actors()]
            placed = {(info.worker, info.name) for info in infos if info.state != "Suspended"}
            resident = {(each.name, held.name) for each in self._client.workers() for held in each.residents}
            return placed == resident and all(info.state in ("Running", "Suspended") for info in infos)

        def no_sandbox_is_left() -> bool:
            if self._class == "python":
                return all(_activations(each.pid) == len(each.residents) for each in self._client.workers())
            held = {
                each.pid: len(each.residents) + len(spares_of(each.pid)) for each in self._client.workers()
            }
            return all(
                _mounted_workspaces(pid) == count and len(sandboxes_of(pid)) <= count + MAX_PRECREATED
                for pid, count in held.items()
            )

        def no_process_is_left() -> bool:
            strays = set(earlier) - set(self._rig.processes())
            workers = self._rig.processes("substrate.worker")  # Each is `unshare`, a shell and Python.
            return not any(map(is_alive, strays)) and len(workers) == 3 * self._rig.workers

        for check in (nothing_is_in_between, no_sandbox_is_left, no_process_is_left):
            retry(check, check.__name__.replace("_", " "))


def _succeeds(operate: Callable[[], object]) -> bool:
    try:
        operate()
    except substrate.Corrupt as error:
        raise Violation(f"a snapshot is damaged: {error}") from error
    except substrate.Error:
        return False
    return True


def _require_announced(subject: Subject) -> None:
    """The history has checked the header and `RolledBack`."""
    if subject.actor.info().rollbacks != subject.history.rollbacks:
        raise Violation(f"{subject.actor.name}: info() and the header disagree on its rollbacks")
    if not any(event.kind == "rolled-back" for event in subject.actor.events()):
        raise Violation(f"{subject.actor.name}: no event tells of its rollback")


def _activations(worker: int) -> int:
    """A template stays at the root of its jail."""
    count = 0
    for process in python_processes_of(worker):
        with suppress(psutil.NoSuchProcess):
            count += process.cwd().endswith(WORKSPACE)
    return count


def _mounted_workspaces(worker: int) -> int:
    mounts = Path(f"/proc/{worker}/mountinfo").read_text().splitlines()
    return sum("/slot-" in mount and " - overlay " in mount for mount in mounts)
