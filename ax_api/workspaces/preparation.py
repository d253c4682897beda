"""Fills one actor's folders, by running the program in `sandbox/` in it."""

from __future__ import annotations

import functools
import io
import zipfile
from dataclasses import dataclass
from importlib import resources

import msgspec

from ax_api.resources.control import ROLE_LABEL, Control, call, workspace_label
from ax_api.resources.records import Refusal
from ax_api.workspaces import plan
from ax_api.workspaces.execution import (
    GIT,
    GIT_ENVIRONMENT,
    MAX_OUTPUT_BYTES,
    PYTHON,
    PreparationFailed,
    execute,
)
from substrate.errors import Error, RolledBack, SuspendFailed
from substrate.model import limits
from substrate.proto import control_pb2 as pb

_PROGRAM = "/tmp/ax-prepare.pyz"
_MARGIN_SECONDS = 10  # The program keeps its own deadline, and has this long to say that it passed.


@dataclass(frozen=True)
class PreparationRequest:
    atespace: str
    parts: list[plan.Part]
    base: pb.ActorSpec  # The Task's image, Gateway and Models.
    goal_provider: str
    timeout: float
    setting: str  # What else of the Task shapes the parts.

    @property
    def content(self) -> str:
        """A digest of what is prepared. Requests with the same one share a result."""
        return plan.digest(self.base.image_digest, self.parts)

    @property
    def lineage(self) -> str:
        """A digest of the bindings. A result supersedes an earlier one with the same digest."""
        bindings = [(part.name, part.path, part.goal) for part in self.parts]
        return plan.digest(self.base.image, self.setting, bindings)

    @property
    def circumstances(self) -> str:
        """A digest of the access and limits. Requests share a failure only if this is the same too."""
        access = self.base.access
        models = [route.SerializeToString(deterministic=True) for route in access.models]
        outer = [each.SerializeToString() for each in (*access.outer_rules, *access.shared_budgets)]
        rules = [*access.egress, *(f"approval {rule}" for rule in access.needs_approval), *outer]
        return plan.digest(rules, models, access.max_tokens, self.base.memory, self.timeout)


class Report(msgspec.Struct):
    """The program's last line on stderr."""

    failure: tuple[str, str] | None = None  # Reason and message.
    unmet_goal: str = ""
    left_out: list[str] = []
    seconds: float = 0


class Outcome(Report):
    format: int = 1
    actor: str = ""
    actor_id: str = ""
    checkpoint: str = ""
    transcript: bytes = b""
    circumstances: str = ""
    account: str = ""  # Of the Task that it was first made for, which paid for it.
    tokens: tuple[int, int] = (0, 0)  # Prompt and completion.
    refusals: list[Refusal] = []

    @property
    def succeeded(self) -> bool:
        return not self.failure and not self.unmet_goal


@functools.cache
def _program() -> bytes:
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as files:
        files.writestr(zipfile.ZipInfo("__main__.py"), "from sandbox.main import main\nmain()\n")
        for source in sorted(
            resources.files("ax_api.workspaces.sandbox").iterdir(), key=lambda each: each.name
        ):
            if source.name.endswith(".py"):
                files.writestr(zipfile.ZipInfo(f"sandbox/{source.name}"), source.read_bytes())
    return archive.getvalue()


class Preparation:
    def __init__(self, control: Control, request: PreparationRequest, actor_name: str) -> None:
        self._control = control
        self._request = request
        self._actor = pb.Ref(atespace=request.atespace, name=actor_name)
        self._outcome = Outcome(
            actor=actor_name, circumstances=request.circumstances, account=request.base.access.token_account
        )

    async def run(self) -> Outcome:
        """Prepare and store the folders. Only faults of the platform raise; the Workspace's are returned."""
        try:
            await self._create()
            await self._stage("fetch")
            if any(part.commands or part.goal for part in self._request.parts):
                # From here on the Workspace's own code runs, so the repositories' credentials go.
                update = pb.UpdateActorRequest(actor=self._actor, access=self._request.base.access)
                await call(self._control.UpdateActor(update))
                await self._stage("set-up")
            await self._store()
        except PreparationFailed as error:
            await self._record_usage()
            advice = "".join(
                f"; {destination} was refused: "
                + (f"the egress rule {rule} would allow it" if rule else reason)
                for destination, _, reason, rule in self._outcome.refusals[-3:]
            )
            self._outcome.failure = (error.reason, f"{error}{advice}")
        return self._outcome

    async def _create(self) -> None:
        request, labels = self._request, {ROLE_LABEL: "workspace"}
        for part in request.parts:
            labels |= workspace_label(part.name)
        spec = pb.ActorSpec(
            persist=[folder for folder in plan.layers(request.parts) if folder != "/workspace"]
        )
        spec.MergeFrom(request.base)
        for rules in (
            "egress",
            "needs_approval",
            "outer_rules",
        ):  # Only our own code runs in the first stage.
            spec.access.ClearField(rules)
        spec.access.MergeFrom(
            plan.clone_access(each.remote for part in request.parts for each in part.checkouts())
        )
        create = pb.CreateActorRequest(
            atespace=request.atespace, name=self._actor.name, spec=spec, labels=labels
        )
        self._actor.id = self._outcome.actor_id = (await call(self._control.CreateActor(create))).id
        self._actor.rollbacks = 0  # A half-filled folder must never pass for a whole one.
        program = pb.FileRequest(actor=self._actor, path=_PROGRAM)
        await call(
            self._control.WriteFile(iter([pb.WriteFileRequest(file=program, data=_program(), last=True)]))
        )

    async def _stage(self, stage: str) -> None:
        request, outcome = self._request, self._outcome
        seconds = max(request.timeout - outcome.seconds, 0)
        job = {
            "stage": stage,
            "parts": request.parts,
            "layers": plan.layers(request.parts),
            "git": GIT,
            "provider": request.goal_provider,
            "seconds": seconds,
        }
        start = pb.StartProcessRequest(
            actor=self._actor,
            command=[PYTHON, "-I", "-B", "-X", "utf8", _PROGRAM],
            env=GIT_ENVIRONMENT,
            timeout=seconds + _MARGIN_SECONDS,
            parkable=stage == "set-up" and any(part.goal for part in request.parts),
        )
        try:
            done = await execute(self._control, start, msgspec.json.encode(job))
        except Error:
            await self._refuse_if_over_a_limit()
            raise
        outcome.transcript = (outcome.transcript + done.stdout)[-MAX_OUTPUT_BYTES:]
        if done.timed_out:
            raise PreparationFailed(
                "BootstrapTimeout", f"not done within AX_BOOTSTRAP_TIMEOUT, {request.timeout:g} s"
            )
        try:
            report = msgspec.json.decode(done.stderr.rstrip().rpartition(b"\n")[2], type=Report)
        except msgspec.DecodeError:
            reason = done.stderr.decode(errors="replace")[-1000:]
            raise PreparationFailed(
                "SetupFailed", f"preparation ended with code {done.code}: {reason}"
            ) from None
        outcome.seconds += report.seconds
        outcome.left_out += report.left_out
        outcome.unmet_goal = report.unmet_goal
        if report.failure:
            raise PreparationFailed(*report.failure)

    async def _get_actor(self) -> pb.Actor:
        ref = pb.Ref(atespace=self._actor.atespace, name=self._actor.name)
        return await call(self._control.GetActor(ref))

    async def _refuse_if_over_a_limit(self) -> None:
        actor = await self._get_actor()
        if limit := limits.job_failure(actor.last_error):
            raise PreparationFailed(limit, f"while preparing its Workspaces: {actor.last_error}")

    async def _record_usage(self) -> None:
        usage = (await self._get_actor()).usage
        self._outcome.tokens = usage.prompt_tokens, usage.completion_tokens
        self._outcome.refusals = [
            Refusal(each.destination, each.count, each.reason, each.rule) for each in usage.refusals
        ]

    async def _store(self) -> None:
        try:
            stored = await call(self._control.SuspendActor(pb.SuspendRequest(actor=self._actor)))
        except SuspendFailed as error:
            raise PreparationFailed("SuspendFailed", f"cannot store the prepared files: {error}") from None
        if stored.rollbacks:
            raise RolledBack("the sandbox was lost while its Workspace was being prepared")
        await self._record_usage()
        self._outcome.checkpoint = (await call(self._control.Checkpoint(self._actor))).id
