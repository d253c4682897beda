"""Brings one Task's actor in line with its spec, then its status in line with the actor.

Every step can be repeated, so an attempt may end anywhere and another controller may make the next one.
"""

from __future__ import annotations

import asyncio
import copy
import time
from collections.abc import Sequence
from contextlib import suppress

from ax_api.controller import dependencies, observation, outputs, probes, retries, translation
from ax_api.controller.attempt import Attempt
from ax_api.controller.dependencies import Dependencies
from ax_api.controller.hooks import Hook
from ax_api.controller.lookups import Lookups
from ax_api.resources import edits, status, timers
from ax_api.resources.control import BOOT_LABEL, ROLE_LABEL, TASK_LABEL, UID_LABEL, Control, call, if_found
from ax_api.resources.records import TaskRecord
from ax_api.resources.validation import binding_path
from ax_api.workspaces.execution import PreparationFailed
from ax_api.workspaces.plan import is_within
from ax_api.workspaces.seeding import Seeding, WorkspaceSeeder
from substrate import errors
from substrate.proto import control_pb2 as pb

START_ATTEMPTS = 3
ATTEMPT_VARIABLE = "AX_ATTEMPT"

_QUOTA_POLL_SECONDS = 0.5
_PERMANENT_ERRORS = (errors.InvalidArgument, errors.Incompatible, errors.Corrupt)
_RETRIED_ERRORS = (errors.ImageError, errors.StartFailed)
_CANNOT_RUN = (errors.StartFailed, errors.NoCapacity, errors.Timeout, errors.RolledBack)


class Blocked(Exception):
    """The Task waits for an AX resource, whose arrival queues it again."""


class Requeue(Blocked):
    """The Task waits for something that causes no event, so it must be polled."""


def _asks_to_suspend(record: TaskRecord) -> bool:
    """Whether a user wants it suspended. A pending wake is awaited first, or it would undo that."""
    return record.resource.spec.suspend and record.resource.status.phase != status.TERMINATING


class Reconciler:
    """The steps of one attempt to reconcile one Task."""

    def __init__(
        self,
        attempt: Attempt,
        lookups: Lookups,
        stub: Control,
        seeder: WorkspaceSeeder,
        hooks: Sequence[Hook],
    ) -> None:
        self._hooks = hooks
        self._attempt = attempt
        self._lookups = lookups
        self._control = stub
        self._seeder = seeder
        self._task, self._status = attempt.record.resource, attempt.record.resource.status
        self._intent, self._progress = attempt.record.intent, attempt.record.progress
        self._boot = edits.boot_fingerprint(self._task.spec)
        self._actor: pb.Actor | None = None

    async def run(self) -> pb.Actor | None:
        """Returns the actor as the status now shows it. Raises Blocked or an Error for another attempt."""
        try:
            for hook in self._hooks:
                await hook.before(self._attempt)
            await self._find_actor()
            if self._status.phase == status.TERMINATING:
                await self._delete()
                return None
            if time.time() >= timers.removal(self._attempt.record):
                await self._attempt.expire()
                return None
            retries.follow_requests(self._attempt.record, self._boot)
            await self._check_deadline()
            await self._advance()
            await self._observe()
            await self._run_hooks()
        except (Blocked, errors.Error) as error:
            if self._actor:
                observation.observe_facts(self._attempt.record, self._actor)
            if isinstance(error, errors.Error):
                self._report(type(error).__name__, str(error))
            elif self._status.phase != status.TERMINATING:
                await self._run_hooks()
            await self._attempt.save()
            raise
        await self._attempt.save()
        return self._actor

    async def _run_hooks(self) -> None:
        for hook in self._hooks:
            await hook.after(self._attempt, self._actor)

    @property
    def _ref(self) -> pb.Ref:
        key = self._attempt.key
        return pb.Ref(atespace=key.atespace, name=key.name, id=self._actor.id if self._actor else "")

    async def _find_actor(self) -> None:
        actor = await if_found(self._control.GetActor(self._ref))
        self._actor = actor if actor and actor.labels.get(UID_LABEL) == self._intent.uid else None
        if self._actor and not self._progress.actor_id:
            self._progress.actor_id, self._progress.rollbacks = self._actor.id, self._actor.rollbacks

    async def _delete(self) -> None:
        if self._actor:
            async with self._attempt.idle():
                await if_found(self._control.DeleteActor(self._ref))
            await self._find_actor()
            if self._actor:
                raise Requeue
        for hook in self._hooks:
            await hook.before_removal(self._attempt)
        await self._attempt.remove()

    def _has_old_files(self) -> bool:
        """Whether the actor has yet to be restarted for a retry or a rerun."""
        return bool(self._actor and self._actor.spec.files_version != self._progress.files_version)

    def _present_actor(self) -> pb.Actor | None:
        """The actor, unless what it shows is from an earlier attempt."""
        return self._actor if self._progress.boot == self._boot and not self._has_old_files() else None

    async def _check_deadline(self) -> None:
        """End the command if its time is up. One that has ended by itself keeps its own result."""
        actor, progress = self._actor, self._progress
        if not ((present := self._present_actor()) and observation.is_finished(present)):
            retries.check_deadline(self._attempt.record, time.time())
        if not (progress.expired and actor) or observation.is_finished(actor):
            return
        if progress.has_ended and not (actor.state == "Running" and actor.spec.command):
            return
        await self._attempt.save()  # First, so that its exit is never taken for a failure of its own.
        if actor.tier != "new" and (progress.is_counted or actor.worker) and not actor.stopped_by_state_loss:
            async with self._attempt.idle():
                with suppress(*_CANNOT_RUN):
                    await call(self._control.EndCommand(self._ref))
            await self._find_actor()
        if self._actor and not observation.is_finished(self._actor):
            await self._suspend()

    async def _advance(self) -> None:
        progress = self._progress
        if self._actor is None and (progress.expired or (progress.boot and not self._may_start_afresh())):
            return
        try:
            if progress.synced != self._intent.generation:
                progress.failure = None
                await self._sync()
                progress.synced = self._intent.generation
            if not (progress.failure or progress.expired) and time.time() >= progress.retry_at:
                progress.retry_at = 0
                await self._retry_if_due()
                await self._apply_request()
            progress.failed_starts = 0
        except PreparationFailed as error:
            if not progress.boot:
                status.set_condition(self._status, "WorkspaceReady", False, error.reason, str(error))
            self._fail(error.reason, str(error))
        except (*_PERMANENT_ERRORS, *_RETRIED_ERRORS) as error:
            progress.failed_starts += 1
            if not isinstance(error, _PERMANENT_ERRORS) and progress.failed_starts < START_ATTEMPTS:
                raise
            self._fail(type(error).__name__, str(error))

    def _may_start_afresh(self) -> bool:
        """Whether to replace an actor that is gone: only if a user has edited or resumed the Task."""
        progress = self._progress
        if not progress.actor_id and time.time() < self._intent.fork_deadline:
            raise Requeue
        resumed = self._intent.requested_at > progress.obeyed and not self._task.spec.suspend
        if progress.boot != self._boot or (resumed and progress.failure):
            progress.actor_id, progress.boot, progress.bound, progress.folders = "", "", {}, []
            progress.synced, progress.retry_at = -1, 0
            return True
        progress.obeyed = self._intent.requested_at
        if not self._status.HasField("exit_code"):
            self._fail(
                "ActorDeleted", f"its actor is gone; `ax resume {self._attempt.key.name}` starts it afresh"
            )
        return False

    def _fail(self, reason: str, message: str) -> None:
        self._progress.failure = (reason, message + self._earlier_run())
        self._progress.synced, self._progress.failed_starts = self._intent.generation, 0

    def _set_pending(self, reason: str, message: str) -> None:
        status.set_phase(self._status, status.PENDING, reason, message + self._earlier_run())

    def _earlier_run(self) -> str:
        outdated = self._actor and self._actor.labels.get(BOOT_LABEL) != self._boot
        return " (the sandbox is left as it was before the change)" if outdated else ""

    def _report(self, reason: str, message: str) -> None:
        if self._status.phase == status.PENDING:
            self._set_pending(reason, message)
        else:
            status.add_event(self._status, reason, message, warning=True)

    async def _sync(self) -> None:
        runs_on = self._actor and self._progress.boot == self._boot
        routes = self._actor.spec.access.models if self._actor and runs_on else ()
        found = await dependencies.look_up(self._task, self._lookups, routes)
        access = translation.access(
            self._task, found, self._intent.token_account, self._progress.mcp_rules if runs_on else ()
        )
        translation.confine(access, self._task.spec, self._intent.parentage)
        missing = ", ".join(description for _, description in found.missing)
        if self._actor:
            await self._update_in_place(self._actor, access, found)
        if self._actor and self._actor.labels.get(BOOT_LABEL) == self._progress.boot == self._boot:
            status.set_caveat(
                self._status, "ReferencesResolved", "NotFound", missing and f"{missing} not found"
            )
            return
        if self._progress.expired:
            return
        if self._actor and self._task.spec.suspend:
            await self._apply_request()
        if found.missing:
            self._set_pending(f"{found.missing[0][0]}NotFound", f"waiting for {missing}")
            raise Requeue if any(kind == "Secret" for kind, _ in found.missing) else Blocked
        await self._start(access, found)

    def _labels(self, boot: str) -> dict[str, str]:
        return {
            ROLE_LABEL: "task",
            TASK_LABEL: self._attempt.key.name,
            UID_LABEL: self._intent.uid,
            BOOT_LABEL: boot,
        }

    async def _update_in_place(self, actor: pb.Actor, access: pb.Access, found: Dependencies) -> None:
        """Give the actor the settings that need no restart."""
        priority = self._task.spec.priority
        labels = self._labels(actor.labels.get(BOOT_LABEL, ""))
        labelled = labels.items() <= dict(actor.labels).items()
        applied = status.condition(self._status, "GatewayReady")
        alike = actor.spec.access == access and actor.priority == priority
        if not alike or not labelled or not applied or applied.status != "True":
            request = pb.UpdateActorRequest(
                actor=self._ref, access=access, priority=priority, labels=pb.Labels(labels=labels, merge=True)
            )
            try:
                self._actor = await call(self._control.UpdateActor(request))
            except errors.Error as error:
                status.set_condition(self._status, "GatewayReady", False, "PolicyApplyFailed", str(error))
                if isinstance(error, errors.InvalidArgument):
                    return  # Only an edit can help, and the Task runs on under its earlier rules.
                raise
        self._rules_in_force(access, found)

    def _rules_in_force(self, access: pb.Access, found: Dependencies) -> None:
        rules = f"allows {', '.join(access.egress)}" if access.egress else "allows no egress"
        if (name := self._task.spec.gateway.name) and not found.gateway:
            message = f'Gateway "{name}" not found; {rules}'
            status.set_condition(self._status, "GatewayReady", False, "GatewayNotFound", message)
        else:
            status.set_condition(self._status, "GatewayReady", True, "PoliciesApplied", rules)

    async def _start(self, access: pb.Access, found: Dependencies) -> None:
        """Create the actor, or restart it on its files. It runs once `_apply_request` wakes it."""
        spec, progress = self._task.spec, self._progress
        image = await self._attempt.wait(
            self._lookups.image(self._task.metadata.atespace, translation.image_reference(spec))
        )
        actor = translation.actor_spec(spec, image.digest, access)
        seeding = await self._seed(actor, found)
        # Folders stay even when no longer bound, so that a restart never drops files.
        folders = sorted({*self._kept_folders(), *seeding.folders})
        actor.persist.extend(folder for folder in folders if folder != "/workspace")
        actor.log_preface = seeding.transcript
        # The earlier seeds still count if the actor has never run.
        seeds = dict(earlier.spec.seeds if (earlier := self._actor_with_files()) else {}) | seeding.seeds
        for folder, checkpoint in seeds.items():
            actor.seeds[folder].CopyFrom(checkpoint)
        await self._report_limits(actor, image)
        await self._put_actor(actor)

        self._status.image = translation.describe_image(spec, image.digest)
        self._rules_in_force(access, found)
        self._report_workspaces(seeding)
        status.set_caveat(self._status, "ReferencesResolved", "", "")
        progress.boot, progress.folders, progress.mcp_rules = (
            self._boot,
            folders,
            translation.mcp_rules(found),
        )
        retries.begin_attempt(self._attempt.record)
        assert self._actor
        progress.actor_id, progress.rollbacks = self._actor.id, self._actor.rollbacks
        self._status.actor = self._actor.name
        self._set_pending("Starting", "waiting for a worker to start it")
        await self._attempt.save()

    async def _seed(self, actor: pb.ActorSpec, found: Dependencies) -> Seeding:
        spec = self._task.spec
        if all(binding_path(binding) in self._progress.bound for binding in spec.workspaces):
            return Seeding()
        if not self._progress.boot:
            status.set_condition(self._status, "WorkspaceReady", False, "Initializing")
        self._set_pending("WorkspaceInitializing", "preparing its Workspaces")
        await self._attempt.save()
        goal_provider = dependencies.provider(found.goal_model) if found.goal_model else ""
        base = translation.preparation_spec(actor, found.goal_model)
        seeding = await self._attempt.wait(
            self._seeder.seed(self._task, found.workspaces, base, goal_provider, self._progress)
        )
        earlier = None if self._has_old_files() else self._actor
        if earlier and (earlier.generation or earlier.state != "Suspended"):
            await self._keep_existing_files(seeding)
        return seeding

    def _actor_with_files(self) -> pb.Actor | None:
        """The actor, unless a rerun is to replace its folders and their starting content."""
        return None if self._has_old_files() and not self._progress.boot else self._actor

    def _kept_folders(self) -> set[str]:
        """The Task's kept folders. The actor may know of more than the record, after a crash."""
        return {*self._progress.folders, *(actor.spec.persist if (actor := self._actor_with_files()) else ())}

    async def _keep_existing_files(self, seeding: Seeding) -> None:
        """Drop each new folder whose layer would hide files that the Task already has there."""
        kept = {*self._kept_folders(), "/workspace"}
        for folder in sorted(set(seeding.folders) - kept):
            if any(is_within(folder, outer) for outer in kept):
                async with self._attempt.idle():
                    taken = await probes.may_exist(self._control, self._ref, folder)
                if taken:
                    seeding.folders.remove(folder)
                    seeding.seeds.pop(folder, None)
                    seeding.left_out.append(f"{folder} keeps its files, so nothing new was put there")

    async def _retry_if_due(self) -> None:
        """Restart the actor as it is, so that a retry gets the image and files that the first attempt got."""
        if self._actor and self._has_old_files():
            spec = copy.deepcopy(self._actor.spec)
            spec.log_preface = b""
            await self._put_actor(spec)

    async def _put_actor(self, spec: pb.ActorSpec) -> None:
        labels, key, is_fresh = self._labels(self._boot), self._attempt.key, self._has_old_files()
        spec.files_version = self._progress.files_version
        if all(variable.name != ATTEMPT_VARIABLE for variable in self._task.spec.env):
            spec.env[ATTEMPT_VARIABLE] = str(self._status.attempts + 1)
        if self._actor is None:
            create = pb.CreateActorRequest(atespace=key.atespace, name=key.name, spec=spec, labels=labels)
            try:
                self._actor = await call(self._control.CreateActor(create))
            except errors.AlreadyExists:
                self._set_pending(
                    "ActorNameTaken", f'an actor named "{key.name}" exists that is not this Task\'s'
                )
                raise Requeue from None
        elif is_fresh or self._actor.labels.get(BOOT_LABEL) != self._boot:
            update = pb.UpdateActorRequest(
                actor=self._ref, restart_with=spec, labels=pb.Labels(labels=labels, merge=True)
            )
            if self._task.spec.suspend:  # A look at its files may have woken it.
                await self._suspend()
            async with self._attempt.idle():
                self._actor = await call(self._control.UpdateActor(update))
            how = "on fresh files" if is_fresh else "with the changed spec and the same files"
            status.add_event(self._status, "Restarted", how)

    def _report_workspaces(self, seeding: Seeding) -> None:
        earlier = status.condition(self._status, "WorkspaceReady")
        if seeding.unmet:
            status.set_condition(self._status, "WorkspaceReady", False, *seeding.unmet)
        elif not (earlier and earlier.reason in ("NoModel", "GoalFailed")):
            status.set_condition(self._status, "WorkspaceReady", True, "SetupComplete")
        self._progress.goal_tokens |= seeding.tokens
        self._progress.refusals = seeding.refusals or self._progress.refusals
        left_out = list(seeding.left_out)
        for binding in self._task.spec.workspaces:
            folder, fingerprint = binding_path(binding), edits.fingerprint(binding)
            if self._progress.bound.setdefault(folder, fingerprint) != fingerprint:
                left_out.append(f"{folder} keeps its files, so its changed binding was not prepared")
        if left_out:
            status.set_caveat(self._status, "WorkspaceComplete", "PartsLeftOut", "; ".join(left_out))

    async def _report_limits(self, actor: pb.ActorSpec, image: pb.Image) -> None:
        cpu = user = ""
        own_user = image.user.partition(":")[0] not in ("", "0", "root")
        if actor.cpu or own_user:
            cluster = await call(self._control.GetCluster(pb.Empty()))
            if actor.cpu and not cluster.cpu_limits:
                cpu = "the CPU limit is not enforced: the workers cannot use cgroups"
            if own_user and not cluster.image_users:
                user = f"runs as the sandbox's root, not as {image.user}: the workers can map only one user"
        status.set_caveat(self._status, "CPULimitEnforced", "NoCgroups", cpu)
        status.set_caveat(self._status, "ImageUserApplied", "SingleUser", user)

    async def _apply_request(self) -> None:
        """Carry out the last suspend or resume, once."""
        actor, progress = self._actor, self._progress
        if actor is None or progress.obeyed >= self._intent.requested_at:
            return
        # A resume that was asked for before a loss is no consent to carry on after it.
        unseen_loss = actor.stopped_by_state_loss and actor.rollbacks > progress.rollbacks
        if self._task.spec.suspend:
            await self._suspend()
        elif not observation.is_finished(actor) and not unseen_loss:
            resume = pb.ResumeRequest(actor=self._ref, boot=self._intent.from_files)
            waking = call(self._control.ResumeActor(resume))
            reply = await self._attempt.wait(waking, despite=_asks_to_suspend, meanwhile=self._report_quota)
            self._actor = reply.actor
            retries.count_start(self._attempt.record)
        progress.obeyed = self._intent.requested_at

    async def _report_quota(self) -> None:
        """Say so once a first start waits for the atespace's quota. No event tells of that."""
        pause = _QUOTA_POLL_SECONDS
        while self._status.phase == status.PENDING:
            quota = await self._lookups.quota(self._attempt.key.atespace)
            if not (quota.limits.HasField("running") or quota.limits.HasField("memory")):
                return
            if quota.waiting:
                actor = await call(self._control.GetActor(self._ref))
                if actor.state == "Suspended" and actor.waiting:
                    self._set_pending("WaitingForQuota", actor.waiting)
                    await self._attempt.save()
                    return
            await asyncio.sleep(pause)
            pause *= 2

    async def _suspend(self) -> None:
        async with self._attempt.idle():
            self._actor = await call(self._control.SuspendActor(pb.SuspendRequest(actor=self._ref)))

    async def _observe(self) -> None:
        record, progress, actor = self._attempt.record, self._progress, self._present_actor()
        if self._actor is None:
            self._status.worker_ip = self._status.actor = ""
            status.set_caveat(self._status, "GatewayReady", "", "")
        else:
            observation.observe_facts(record, self._actor)
        if progress.failure and actor and observation.has_woken(actor):
            # It failed to wake for us, but has since woken for someone else.
            progress.failure, progress.obeyed = None, self._intent.requested_at
        if progress.failure:
            status.set_phase(self._status, status.FAILED, *progress.failure)
        elif actor:
            await self._observe_attempt(actor)
        elif progress.expired and self._status.phase != status.FAILED:
            observation.observe_phase(record, pb.Actor())
        elif progress.retry_at:
            retries.show_back_off(record)

    async def _observe_attempt(self, actor: pb.Actor) -> None:
        record, progress = self._attempt.record, self._progress
        if observation.has_woken(actor) or actor.stopped_by_state_loss:
            retries.count_start(record)
        ending = observation.ending_of(record, actor)
        if ending and retries.try_again(record, ending, time.time()):
            return
        if ending and ending.reason != "StateLost" and progress.collected != list(self._task.spec.outputs):
            async with self._attempt.idle():
                await outputs.collect(self._control, record, actor)
        awaited = self._task.spec.runner == "image" and not progress.runner_ready
        if awaited and actor.state == "Running" and not ending:
            async with self._attempt.idle():
                progress.runner_ready = await probes.runner_is_ready(self._control, self._ref)
        observation.observe_phase(record, actor)
        if self._status.phase == status.RUNNING:
            retries.count_start(record)  # One from release 0.1.0 may be parked, and has no count.
            if awaited and not progress.runner_ready:
                raise Requeue
