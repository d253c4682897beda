"""What `ax describe` prints for each kind."""

from __future__ import annotations

import json
import shlex
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from google.protobuf import json_format

from ax_api.cli.resources import kinds
from ax_api.cli.resources.labels import format_labels
from ax_api.cli.resources.tables import RESIDENT_HEADER, phase, resident_cells, resource_rows
from ax_api.cli.text import NONE, age, printable, since, table
from ax_api.proto import ax_pb2 as ax
from substrate.model.units import format_size
from substrate.proto import control_pb2 as pb

# A label with its text, or with a list of lines. It is left out if that is empty.
Field = tuple[str, str | list[str]]


def description(
    kind: kinds.Kind, resource: Any, events: Sequence[pb.Event] = (), actor: pb.Actor | None = None
) -> list[str]:
    """The lines for a resource. An actor comes with its `events`, and a Task with its `actor`."""
    metadata = kind.metadata(resource)
    fields: list[Field] = [
        ("Name", metadata.name),
        ("Atespace", getattr(metadata, "atespace", "")),
        ("Labels", format_labels(kind.labels(resource))),
        *(_task(resource, actor) if kind is kinds.TASK else _FIELDS[kind](resource)),
        ("Events", _table("AGE KIND DETAIL", ((since(e.time), e.kind, e.detail) for e in events))),
    ]
    width = max(len(label) for label, value in fields if value and isinstance(value, str)) + 3
    lines = []
    for label, value in fields:
        if value and isinstance(value, str):
            lines.append(f"{label}:".ljust(width) + value)
        elif value:
            lines += [f"{label}:", *(f"  {line}" for line in value)]
    return [printable(line) for line in lines]


def _table(header: str, rows: Iterable[Sequence[object]]) -> list[str]:
    rows = list(rows)
    return table([header.split(), *rows]) if rows else []


def _details(first: str, **details: object) -> str:
    return "  ".join(filter(None, [first, *(f"{key}={value}" for key, value in details.items() if value)]))


def _ago(unix_time: float) -> str:
    return f"{since(unix_time)} ago" if unix_time else ""


def _usage(usage: ax.UsageStats | pb.Usage) -> Field:
    used = usage.prompt_tokens or usage.completion_tokens
    return "Tokens", f"{usage.prompt_tokens} prompt, {usage.completion_tokens} completion" if used else ""


def _refusals(refusals: Iterable[ax.Refusal | pb.Refusal]) -> Field:
    rows = ((one.destination, one.count, one.reason, one.rule or NONE) for one in refusals)
    return "Refused Egress", _table("DESTINATION COUNT REASON RULE-TO-ALLOW", rows)


def _residency(actor: pb.Actor) -> Iterator[Field]:
    yield "Tier", actor.tier
    if actor.worker:
        yield "CPU", f"{actor.cpu:.2f} cores now, {actor.cpu_seconds:.1f} s since it woke"
        yield "Memory", format_size(actor.resident_memory)
    yield "Unsaved Work", "yes" if actor.unsaved else "no"


def _task(task: ax.Task, actor: pb.Actor | None) -> Iterator[Field]:
    spec, status = task.spec, task.status
    yield "Phase", phase(task)
    yield "Exit Code", str(status.exit_code) if status.HasField("exit_code") else ""
    yield "Parent", status.parent
    yield "Max Children", str(spec.children.max or "")
    yield "Pending Approval", _details(status.pending_approval.action, id=status.pending_approval.id)
    yield (
        "Attempts",
        _details(str(status.attempts or ""), retries=spec.retries, platformFaults=status.platform_faults),
    )
    yield "Started", _ago(status.started_at.seconds)
    yield "Finished", _ago(status.finished_at.seconds)
    yield "Deadline", spec.deadline
    yield "TTL", spec.ttl_after_finished
    yield "Outputs", ", ".join(spec.outputs)
    yield "Actor", status.actor or NONE
    yield "Worker IP", status.worker_ip or NONE
    if actor:
        yield "Waiting", actor.waiting
        yield from _residency(actor)
    yield "Gateway", spec.gateway.name
    yield "Workspaces", [_details(one.name, path=one.path, goal=one.goal) for one in spec.workspaces]
    yield "Image", status.image or spec.image
    yield "Command", shlex.join(spec.command)
    yield "Models", ", ".join(spec.models)
    for label, amounts in (("Requests", spec.resources.requests), ("Limits", spec.resources.limits)):
        yield label, _details("", cpu=amounts.cpu, memory=amounts.memory)
    yield "Priority", str(spec.priority or "")
    yield "Token Budget", str(spec.budget.max_tokens or "")
    yield _usage(status.usage)
    conditions = ((one.type, one.status, one.reason, one.message) for one in status.conditions)
    yield "Conditions", _table("TYPE STATUS REASON MESSAGE", conditions)
    yield _refusals(status.refusals)
    events = ((since(one.time.seconds), one.type, one.reason, one.message) for one in status.events)
    yield "Events", _table("AGE TYPE REASON MESSAGE", events) or NONE


def _gateway(gateway: ax.Gateway) -> Iterator[Field]:
    yield "Listeners", [f"{one.name}: {one.port} ({one.protocol})" for one in gateway.spec.listeners]
    hosts = gateway.spec.egress.allowlist.hosts
    yield (
        "Egress Allowlist",
        [_details(f"{one.host}:{one.port or '*'}", approval=one.approval) for one in hosts],
    )


def _approval(approval: ax.Approval) -> Iterator[Field]:
    yield "ID", approval.id
    yield "Host", approval.host
    yield "Requested", _ago(approval.requested_at.seconds)
    yield "Action", approval.action


def _workspace(workspace: ax.Workspace) -> Iterator[Field]:
    spec = workspace.spec
    yield "Git Repositories", [_repository(git) for git in spec.git]
    yield "MCP Registries", [_registry(one) for one in spec.mcp.registries]
    yield "MCP Servers", [_server(one) for one in spec.mcp.servers]
    yield "Skill Registries", [_registry(one) for one in spec.skills.registries]
    yield "Skills Path", spec.skills.path
    yield "Files", [f"{file.path} ({format_size(len(file.content.encode()))})" for file in spec.files]
    yield "Setup Commands", list(spec.setup.commands)


def _repository(git: ax.GitRepo) -> str:
    secret = git.secret_key.name
    return _details(git.repo, name=git.name, branch=git.branch, dir=git.dir, depth=git.depth, secret=secret)


def _registry(registry: ax.MCPRegistry | ax.SkillRegistry) -> str:
    return _details(registry.provider, project=registry.project, query=registry.query)


def _server(server: ax.MCPServer) -> str:
    return f"{server.name}: {server.endpoint or shlex.join([server.command, *server.args])}"


def _model(model: ax.Model) -> Iterator[Field]:
    spec = model.spec
    yield "Provider", spec.provider or NONE
    yield "Model", spec.model or NONE
    yield "Base URL", spec.base_url
    parameters = json_format.MessageToDict(spec.parameters)
    yield "Parameters", [f"{key}: {_parameter(parameters[key])}" for key in sorted(parameters)]
    yield "Secret Key", _details(spec.secret_key.name, key=spec.secret_key.key)


def _parameter(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True).removesuffix(".0")


def _secret(secret: pb.SecretInfo) -> Iterator[Field]:
    yield "Keys", ", ".join(sorted(secret.keys))
    yield "Created", _ago(secret.created_at)
    yield "Updated", _ago(secret.updated_at)


def _spec(spec: pb.ActorSpec) -> Iterator[Field]:
    yield "Class", spec.sandbox_class or "gvisor"
    yield "Image", _details(spec.image or "<default>", digest=spec.image_digest)
    yield "Command", shlex.join(spec.command)
    yield "Port", str(spec.port or "")
    yield "Limits", _details("", cpu=spec.cpu, memory=spec.memory and format_size(spec.memory))
    requested = spec.memory_request and format_size(spec.memory_request)
    yield "Requests", _details("", cpu=spec.cpu_request, memory=requested)
    yield "Priority", str(spec.priority or "")
    yield "Persist", ", ".join(spec.persist)
    yield "Egress", ", ".join(spec.access.egress) or NONE


def _actor(actor: pb.Actor) -> Iterator[Field]:
    yield "ID", actor.id
    if actor.stopped_by_state_loss:
        yield "State", f"{actor.state} (stopped after losing unsaved work)"
    else:
        yield "State", actor.state + (" (on request)" if actor.explicitly_suspended else "")
    yield "Exit Code", str(actor.exit_code) if actor.HasField("exit_code") else ""
    yield "Waiting", actor.waiting
    yield "Unsaveable", actor.unsaveable
    yield "Last Error", "" if actor.last_error == actor.unsaveable else actor.last_error
    yield "Worker", actor.worker or NONE
    yield from _residency(actor)
    yield from _spec(actor.spec)
    yield "Generation", str(actor.generation)
    yield "Rollbacks", str(actor.rollbacks)
    yield "Held", format_size(actor.held_bytes)
    yield "Uploaded", format_size(actor.uploaded_bytes)
    yield "Created", _ago(actor.created_at)
    yield "Expires", f"in {age(actor.expires_at - time.time())}" if actor.expires_at else ""
    yield _usage(actor.usage)
    yield "Failed Model Call", actor.usage.last_failure
    yield "Cut Model Calls", str(actor.usage.cut_calls or "")
    yield _refusals(actor.usage.refusals)


def _template(template: pb.Template) -> Iterator[Field]:
    yield from _spec(template.spec)
    yield "Golden", str(template.golden).lower()
    yield "TTL", age(template.ttl) if template.ttl else ""
    yield "Created", _ago(template.created_at)


def _image(image: pb.Image) -> Iterator[Field]:
    config = image.config
    yield "Reference", image.reference
    yield "Layers", f"{image.layers}, of {format_size(image.size)}"
    yield "User", config.user
    yield "Working Directory", config.cwd
    yield "Command", shlex.join([*config.entrypoint, *config.cmd])
    yield "Environment", [f"{name}={value}" for name, value in sorted(config.env.items())]
    yield "Created", _ago(image.created_at)


def _worker(worker: pb.Worker) -> Iterator[Field]:
    yield "Status", "Draining" if worker.draining else "Ready"
    yield "Node", worker.node
    yield "Address", worker.address
    yield "PID", str(worker.pid)
    yield "Slots", str(worker.slots)
    yield "Residents", f"{worker.running} running, {worker.frozen} frozen, of at most {worker.max_residents}"
    yield "Waiting", _details("", slot=worker.waiting_for_slot, save=worker.waiting_for_save)
    memory = f"{format_size(worker.memory_used)} of {format_size(worker.memory_capacity)} in use"
    if worker.memory_capacity < worker.memory:
        memory += f"; it gets {format_size(worker.memory)} when other programs leave room"
    yield "Memory", memory
    yield "Oldest Unsaved", age(worker.oldest_unsaved) if worker.oldest_unsaved else ""
    residents = sorted((one.name, one.atespace, *resident_cells(one)) for one in worker.residents)
    yield "Actors", _table(" ".join(("NAME", "ATESPACE", *RESIDENT_HEADER)), residents)


def _quota(quota: pb.Quota) -> Iterator[Field]:
    header, cells = resource_rows(kinds.QUOTA, [quota], without=["ATESPACE"])
    return zip(map(str.title, header), cells, strict=True)


_FIELDS: dict[kinds.Kind, Callable[[Any], Iterator[Field]]] = {
    kinds.APPROVAL: _approval,
    kinds.GATEWAY: _gateway,
    kinds.WORKSPACE: _workspace,
    kinds.MODEL: _model,
    kinds.SECRET: _secret,
    kinds.ACTOR: _actor,
    kinds.TEMPLATE: _template,
    kinds.IMAGE: _image,
    kinds.QUOTA: _quota,
    kinds.WORKER: _worker,
}
