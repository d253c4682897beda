"""The Workspaces, Gateway, Models and Secrets that a Task names."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field

from ax_api.controller.lookups import Lookups
from ax_api.proto import ax_pb2 as ax
from ax_api.resources.records import BATCH, Key, R, Records, TaskRecord, if_present, task_key
from ax_api.resources.validation import PROVIDERS
from substrate.proto import control_pb2 as pb

DEFAULT_MODEL_NAME = "default-model"
DEFAULT_PROVIDER = "google"
GEMINI_SECRET = ax.SecretKeyRef(name="gemini-api-secret", key="GEMINI_API_KEY")


@dataclass
class Dependencies:
    workspaces: dict[str, ax.Workspace] = field(default_factory=dict)
    gateway: ax.Gateway | None = None
    models: list[ax.Model] = field(default_factory=list)
    goal_model: ax.Model | None = None  # The first of `models` that has its key.
    missing: list[tuple[str, str]] = field(default_factory=list)  # Kind and description.


def provider(model: ax.Model) -> str:
    return model.spec.provider or DEFAULT_PROVIDER


def model_secret(model: ax.Model) -> ax.SecretKeyRef | None:
    if model.spec.HasField("secret_key"):
        return model.spec.secret_key
    return GEMINI_SECRET if provider(model) == "google" and not model.spec.base_url else None


def implicit_models(models: Sequence[ax.Model], in_use: Collection[str] = ()) -> list[ax.Model]:
    """For each provider: the Model in use, else its only one, else the default one, which comes first."""
    chosen = []
    for name in PROVIDERS:
        own = [model for model in models if provider(model) == name]
        own = [model for model in own if model.metadata.name in in_use] or own
        chosen += own if len(own) == 1 else [m for m in own if m.metadata.name == DEFAULT_MODEL_NAME]
    return sorted(chosen, key=lambda model: model.metadata.name != DEFAULT_MODEL_NAME)


def depends_on(spec: ax.TaskSpec, key: Key) -> bool:
    if key.kind == "workspace":
        return any(binding.name == key.name for binding in spec.workspaces)
    if key.kind == "gateway":
        return spec.gateway.name == key.name
    return not spec.models or key.name in spec.models


async def edit_dependents(records: Records, key: Key, change: Callable[[TaskRecord], TaskRecord]) -> None:
    tasks = (record.resource async for record in records.scan(ax.Task, key.atespace))
    dependents = [task_key(task) async for task in tasks if depends_on(task.spec, key)]
    for start in range(0, len(dependents), BATCH):
        changes = dict.fromkeys(dependents[start : start + BATCH], if_present(change))
        await records.edit_all(ax.Task, changes, "touched")


async def look_up(task: ax.Task, lookups: Lookups, routes: Sequence[pb.ModelRoute]) -> Dependencies:
    """Read all that the Task names. The Models in `routes`, which it already uses, win over newer ones."""
    atespace, spec, found = task.metadata.atespace, task.spec, Dependencies()
    secrets: dict[str, pb.SecretInfo | None] = {}

    async def named(kind: type[R], name: str) -> R | None:
        if resource := await lookups.resource(kind, atespace, name):
            return resource
        found.missing.append((kind.__name__, f'{kind.__name__} "{name}"'))
        return None

    async def missing_secret(secret: ax.SecretKeyRef | None) -> str | None:
        if secret is None:
            return None
        if secret.name not in secrets:
            secrets[secret.name] = await lookups.secret(atespace, secret.name)
        if (info := secrets[secret.name]) is None:
            return f'Secret "{secret.name}"'
        return None if secret.key in info.keys else f'key "{secret.key}" of Secret "{secret.name}"'

    for binding in spec.workspaces:
        if workspace := await named(ax.Workspace, binding.name):
            found.workspaces[binding.name] = workspace
    if spec.gateway.name:
        found.gateway = await named(ax.Gateway, spec.gateway.name)
    if spec.models:
        found.models = [
            model for name in dict.fromkeys(spec.models) if (model := await named(ax.Model, name))
        ]
    else:
        stored = await lookups.models(atespace)
        # AX gives every Task this key, with no Model.
        had_key = any(
            (route.name, route.provider) == (DEFAULT_MODEL_NAME, DEFAULT_PROVIDER) for route in routes
        )
        name_is_free = all(model.metadata.name != DEFAULT_MODEL_NAME for model in stored)
        if (not stored or (had_key and name_is_free)) and not await missing_secret(GEMINI_SECRET):
            stored.append(ax.Model(metadata=ax.ObjectMeta(name=DEFAULT_MODEL_NAME)))
        found.models = implicit_models(stored, {route.name for route in routes})

    for secret in _required_secrets(spec, found):
        if (absent := await missing_secret(secret)) and ("Secret", absent) not in found.missing:
            found.missing.append(("Secret", absent))
    if any(binding.goal for binding in spec.workspaces):
        usable = [model for model in found.models if not await missing_secret(model_secret(model))]
        found.goal_model = usable[0] if usable else None
    return found


def _required_secrets(spec: ax.TaskSpec, found: Dependencies) -> Iterator[ax.SecretKeyRef | None]:
    yield from (one.value_from.secret_key_ref for one in spec.env if one.HasField("value_from"))
    for workspace in found.workspaces.values():
        yield from (git.secret_key for git in workspace.spec.git if git.repo and git.HasField("secret_key"))
    if spec.models:
        yield from map(model_secret, found.models)
