"""Translates a Task into an actor's spec. No I/O."""

from __future__ import annotations

import copy
import json
from collections.abc import Sequence

from google.protobuf.message import Message

from ax_api.controller.dependencies import Dependencies, model_secret, provider
from ax_api.proto import ax_pb2 as ax
from ax_api.resources.records import Parentage
from ax_api.resources.render import to_dict, to_yaml
from ax_api.resources.validation import binding_path
from ax_api.workspaces.plan import declared_servers, egress_rule, url_rule
from substrate.images.inheritance import AX_RUNNER
from substrate.model.units import parse_cpu, parse_size
from substrate.proto import control_pb2 as pb

UPSTREAM_IMAGE = "gcr.io/ax-substrate/ate-images/ax-task-runner"
RUNNER_PORT = 80
MIN_PREPARATION_MEMORY = 2 << 30
DEFAULT_GEMINI_MODEL = "gemini-3.8-flash"
TASK_DOCUMENT = "/metadata/v1alpha1/ax/task"
WORKSPACES_DOCUMENT = "/metadata/v1alpha1/ax/workspaces"

# Linux starts no program that has a variable of 128 KiB.
_MAX_VARIABLE_BYTES = 127 * 1024
_FIRST_ADDITION = 100  # In ax.proto.
_STATE_LOSS = {"": "stop-if-reached", "Resume": "resume", "Fail": "stop"}


def image_reference(spec: ax.TaskSpec) -> str:
    """The image to pull. Empty for the default image, which also replaces upstream's."""
    reference = spec.image.strip()
    is_upstream = reference.partition("@")[0].partition(":")[0] == UPSTREAM_IMAGE
    return "" if is_upstream and spec.runner != "image" else reference


def describe_image(spec: ax.TaskSpec, digest: str) -> str:
    if reference := image_reference(spec):
        return f"{reference} ({digest[:12]})"
    return f"the default image ({digest[:12]})" + (f", in place of {spec.image}" if spec.image else "")


def gateway_rules(gateway: ax.Gateway | None, *, needing_approval: bool = False) -> list[str]:
    listed = gateway.spec.egress.allowlist.hosts if gateway else ()
    hosts = [rule for rule in listed if rule.approval or not needing_approval]
    # In AX that range means `*`. As a CIDR it would match no name, and would open private addresses.
    return [
        egress_rule("*" if rule.host == "0.0.0.0/0" else rule.host, rule.port) for rule in hosts if rule.host
    ]


def model_route(model: ax.Model) -> pb.ModelRoute:
    secret, parameters = model_secret(model), to_dict(model.spec).get("parameters")
    return pb.ModelRoute(
        name=model.metadata.name,
        provider=provider(model),
        model=model.spec.model or (DEFAULT_GEMINI_MODEL if provider(model) == "google" else ""),
        base_url=model.spec.base_url,
        secret=pb.SecretKey(name=secret.name, key=secret.key) if secret else None,
        parameters_json=json.dumps(parameters) if parameters else "",
    )


def mcp_rules(found: Dependencies) -> list[str]:
    return [
        url_rule(server.endpoint)
        for workspace in found.workspaces.values()
        for server in declared_servers(workspace.spec)
        if server.endpoint
    ]


def access(task: ax.Task, found: Dependencies, token_account: str, kept: Sequence[str] = ()) -> pb.Access:
    """What the Task may reach. `kept` are the rules for MCP servers that its files already name."""
    return pb.Access(
        egress=dict.fromkeys([*gateway_rules(found.gateway), *mcp_rules(found), *kept]),
        needs_approval=gateway_rules(found.gateway, needing_approval=True),
        models=map(model_route, found.models),
        max_tokens=task.spec.budget.max_tokens,
        token_account=token_account,
        record=task.spec.record,
        usage_labels=task.metadata.labels,
        documents={
            path: pb.Document(content_type="application/yaml", content=text.encode())
            for path, text in _documents(task, found).items()
        },
    )


def confine(granted: pb.Access, spec: ax.TaskSpec, parentage: Parentage | None) -> None:
    """Keep a child's access within its ancestors'. One that names no Model gets its parent's."""
    if parentage:
        bounds = pb.Access.FromString(parentage.bounds)
        granted.outer_rules.extend(bounds.outer_rules)
        granted.shared_budgets.extend(bounds.shared_budgets)
        if not parentage.counts_labels:
            granted.usage_labels.clear()
        granted.usage_labels.update(bounds.usage_labels)  # So that totals by label cover the whole tree.
        theirs = {route.name: route for route in bounds.models}
        del granted.models[:]
        granted.models.extend(theirs[name] for name in dict.fromkeys(spec.models or theirs) if name in theirs)


def _documents(task: ax.Task, found: Dependencies) -> dict[str, str]:
    shown = ax.Task(api_version=task.api_version, kind=task.kind, metadata=task.metadata, spec=task.spec)
    shown.spec.suspend = False
    workspaces = copy.deepcopy(list(found.workspaces.values()))
    if task.spec.runner == "image":
        # AX's runner refuses keys that it does not know, and would set a Secret's variable to nothing.
        del shown.spec.env[:]
        shown.spec.env.extend(variable for variable in task.spec.env if not variable.HasField("value_from"))
        for resource in (shown, *workspaces):
            _drop_additions(resource)
    documents = {TASK_DOCUMENT: to_yaml(shown)}
    if workspaces:
        documents[WORKSPACES_DOCUMENT] = "---\n".join(map(to_yaml, workspaces))
    return documents


def _drop_additions(message: Message) -> None:
    for field, value in message.ListFields():
        if field.number >= _FIRST_ADDITION:
            message.ClearField(field.name)
        elif field.message_type:
            for inner in value if field.is_repeated else [value]:
                _drop_additions(inner)


def actor_spec(spec: ax.TaskSpec, image_digest: str, granted: pb.Access) -> pb.ActorSpec:
    """The actor's spec, without the Workspaces' folders and their content."""
    limits, requests = spec.resources.limits, spec.resources.requests
    own_runner = spec.runner == "image"
    actor = pb.ActorSpec(
        image=image_reference(spec),
        image_digest=image_digest,
        command=[AX_RUNNER] if own_runner else spec.command,
        cwd=_working_directory(spec),
        job=True,
        port=RUNNER_PORT,
        metadata_port=-1 if own_runner else RUNNER_PORT,
        memory=parse_size(limits.memory or 0),
        cpu=parse_cpu(limits.cpu or 0),
        memory_request=parse_size(requests.memory or 0),
        cpu_request=parse_cpu(requests.cpu or 0),
        priority=spec.priority,
        on_state_loss=_STATE_LOSS[spec.on_state_loss],
        access=granted,
    )
    for name, path in (("AX_TASK_YAML", TASK_DOCUMENT), ("AX_WORKSPACES_YAML", WORKSPACES_DOCUMENT)):
        if path in granted.documents and len(granted.documents[path].content) < _MAX_VARIABLE_BYTES:
            actor.env[name] = granted.documents[path].content.decode()
    for variable in {variable.name: variable for variable in spec.env}.values():
        if variable.HasField("value_from"):
            source = variable.value_from.secret_key_ref
            actor.secret_env[variable.name].CopyFrom(pb.SecretKey(name=source.name, key=source.key))
        else:
            actor.env[variable.name] = variable.value
    return actor


def _working_directory(spec: ax.TaskSpec) -> str:
    """The directory that AX's runner would use. Empty, for WORKDIR, if the image's command may run."""
    if spec.workspaces:
        return binding_path(spec.workspaces[0])
    return "/workspace" if spec.command or spec.runner == "image" or not image_reference(spec) else ""


def preparation_spec(actor: pb.ActorSpec, goal_model: ax.Model | None) -> pb.ActorSpec:
    """The spec of the actor that prepares Workspaces. It has no `env`: other Tasks share the result."""
    granted = copy.deepcopy(actor.access)
    granted.ClearField("documents")
    if goal_model:  # A provider's variables name its first Model.
        granted.models.sort(key=lambda route: route.name != goal_model.metadata.name)
    memory = max(actor.memory, MIN_PREPARATION_MEMORY)
    return pb.ActorSpec(
        image=actor.image,
        image_digest=actor.image_digest,
        memory=memory,
        priority=actor.priority,
        access=granted,
    )
