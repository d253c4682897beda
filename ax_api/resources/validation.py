"""What makes a resource invalid. The server refuses these, and `ax apply` shows their file and line."""

from __future__ import annotations

import ipaddress
import posixpath
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from ax_api.proto import ax_pb2 as ax
from ax_api.resources import outputs
from substrate.errors import InvalidArgument
from substrate.model.names import check_atespace, check_labels, check_name
from substrate.model.units import parse_cpu, parse_duration, parse_size

Resource = ax.Task | ax.Workspace | ax.Gateway | ax.Model
Path = tuple[str | int, ...]

API_VERSION = "ax.io/v1alpha1"
MAX_RESOURCE_BYTES = 1 << 20
MAX_BINDINGS = 16
MAX_HOSTS = 1000
MAX_RETRIES = MAX_CHILDREN = 1000
BOOTSTRAP_TIMEOUT = "AX_BOOTSTRAP_TIMEOUT"
PROVIDERS = ("anthropic", "google", "openai")

_SANDBOX_FOLDERS = ("/.ax", "/dev", "/proc", "/sys")
_HOST_NAME = re.compile(r"(\*\.)?([a-z0-9_]([-\w]{0,61}[a-z0-9])?\.)*(?!\d+\.?$)[-\w]{1,63}\.?", re.A | re.I)
_SCP_ADDRESS = re.compile(r"[-\w.]+@([-\w.]+):(.+)")
_MAX_REF = _MAX_PATH = 1000
_MAX_TIMER_DAYS = 3650
_BAD_REF = re.compile(r"^[-+/.]|[\x00-\x20\x7f~^:?*\[\\]|\.\.|@\{|//|[/.]$")


class Problem(NamedTuple):
    path: Path  # In manifest spelling.
    message: str

    def __str__(self) -> str:
        where = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in self.path)
        return f"{where[1:]}: {self.message}" if where else self.message


def problems(resource: Resource) -> list[Problem]:
    if (size := resource.ByteSize()) > MAX_RESOURCE_BYTES:
        return [Problem((), f"{size} bytes are too many for one resource: the limit is 1 MiB")]
    return [*_metadata(resource.metadata), *_SPEC_CHECKS[type(resource)](resource.spec)]


def binding_path(binding: ax.WorkspaceRef) -> str:
    """The folder where a Task sees a Workspace."""
    return clean_path(binding.path or f"/workspace/{binding.name}")


def clean_path(path: str) -> str:
    return posixpath.normpath(re.sub("^/+", "/", path))


def repository_dir(repo: ax.GitRepo) -> str:
    """Where a repository goes: absolute, or relative to the Workspace's folder."""
    if repo.dir:
        return clean_path(repo.dir)
    if repo.name not in ("", "origin", "repo"):
        return clean_path(repo.name)
    last = re.split("[/:]", repo.repo.removesuffix("/").removesuffix(".git"))[-1]
    return clean_path(last or repo.name or "repo")


def repository_url(repo: str) -> str:
    """The URL to fetch. Sandboxes hold no SSH key, so an SSH address means the same repository over HTTPS."""
    if scp := _SCP_ADDRESS.fullmatch(repo):
        return f"https://{scp[1]}/{scp[2].lstrip('/')}"
    return re.sub(r"^ssh://(?:[^@/]*@)?([^/:]+)(?::\d+)?", r"https://\1", repo)


def _check(path: Path, check: Callable[[Any], object], value: object) -> Iterator[Problem]:
    try:
        check(value)
    except InvalidArgument as error:
        yield Problem(path, str(error))


def _one_of(path: Path, value: str, choices: tuple[str, ...]) -> Iterator[Problem]:
    if value and value not in choices:
        yield Problem(path, f"{value[:80]!r} is not one of {', '.join(choices)}")


def _no_nul(path: Path, text: str) -> Iterator[Problem]:
    if "\0" in text:
        yield Problem(path, "must not contain a NUL character")


def _url(path: Path, url: str, schemes: tuple[str, ...] = ("https", "http")) -> Iterator[Problem]:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in schemes and parts.port != 0 and is_host(parts.hostname or "")
    except ValueError:
        valid = False
    if not valid or "*" in parts.netloc or re.search(r"[\x00-\x20\x7f]", url):
        yield Problem(path, f"must be a URL that starts with {' or '.join(f'{s}://' for s in schemes)}")
    elif parts.password is not None:
        yield Problem(path, "must not hold a password, which every Task could read: put it in a Secret")


def is_host(host: str) -> bool:
    try:
        ipaddress.ip_network(host, strict=False)
    except ValueError:
        return host == "*" or (len(host) <= 253 and bool(_HOST_NAME.fullmatch(host)))
    return True


def _secret(path: Path, secret: ax.SecretKeyRef) -> Iterator[Problem]:
    yield from _check((*path, "name"), check_name, secret.name)
    if not secret.key:
        yield Problem((*path, "key"), "name the key to read from the Secret")


def _metadata(metadata: ax.ObjectMeta) -> Iterator[Problem]:
    yield from _check(("metadata", "name"), check_name, metadata.name)
    yield from _check(("metadata", "atespace"), check_atespace, metadata.atespace)
    yield from _check(("metadata", "labels"), check_labels, metadata.labels)


def _task(spec: ax.TaskSpec) -> Iterator[Problem]:
    yield from _bindings(spec)
    yield from _resources(spec.resources)
    if not 0 <= spec.children.max <= MAX_CHILDREN:
        yield Problem(("spec", "children", "max"), f"must be from 0 to {MAX_CHILDREN}")
    yield from _results(spec)
    if re.search(r"^-|[\x00-\x1f\x7f]", spec.image):
        yield Problem(("spec", "image"), f"{spec.image[:80]!r} is not an image reference")
    if spec.command and not spec.command[0]:
        yield Problem(("spec", "command", 0), "the program's name is empty")
    for index, argument in enumerate(spec.command):
        yield from _no_nul(("spec", "command", index), argument)
    for index, variable in enumerate(spec.env):
        path: Path = ("spec", "env", index)
        if not re.fullmatch(r"[^=\0]+", variable.name):
            yield Problem((*path, "name"), "a variable needs a name, without '='")
        yield from _no_nul((*path, "value"), variable.value)
        if variable.name == BOOTSTRAP_TIMEOUT and variable.value:
            yield from _check((*path, "value"), parse_duration, variable.value)
        if variable.HasField("value_from"):
            yield from _secret((*path, "valueFrom", "secretKeyRef"), variable.value_from.secret_key_ref)
            if variable.value:
                yield Problem(path, "give either value or valueFrom, not both")
    if spec.gateway.name:
        yield from _check(("spec", "gateway", "name"), check_name, spec.gateway.name)
    for index, model in enumerate(spec.models):
        yield from _check(("spec", "models", index), check_name, model)
    yield from _one_of(("spec", "runner"), spec.runner, ("builtin", "image"))
    yield from _one_of(("spec", "onStateLoss"), spec.on_state_loss, ("Resume", "Fail"))
    if spec.priority:
        from substrate.model.specs import check_priority  # Late, so that `ax apply` starts quickly.

        yield from _check(("spec", "priority"), check_priority, spec.priority)
    if spec.budget.max_tokens < 0:
        yield Problem(("spec", "budget", "maxTokens"), "must not be negative")


def _results(spec: ax.TaskSpec) -> Iterator[Problem]:
    for key, duration in (("deadline", spec.deadline), ("ttlAfterFinished", spec.ttl_after_finished)):
        if duration:
            yield from _check(("spec", key), _check_timer, duration)
    if not 0 <= spec.retries <= MAX_RETRIES:
        yield Problem(("spec", "retries"), f"must be from 0 to {MAX_RETRIES}")
    if len(spec.outputs) > outputs.MAX_OUTPUTS:
        yield Problem(("spec", "outputs"), f"a Task has at most {outputs.MAX_OUTPUTS} outputs: name a folder")
        return
    folder = binding_path(spec.workspaces[0]) if spec.workspaces else "/workspace"
    places = [outputs.locate(output, posixpath.join("/", folder)) for output in spec.outputs]
    for index, (output, (name, place)) in enumerate(zip(spec.outputs, places, strict=True)):
        path: Path = ("spec", "outputs", index)
        if not output.strip() or len(output) > _MAX_PATH:
            yield Problem(path, f"must be the path of a file or folder, of at most {_MAX_PATH} characters")
        elif "*" in output or output.startswith("~"):
            yield Problem(path, f"{output[:80]!r} is not expanded by a shell: name the file, or its folder")
        elif found := list(_folder(path, place)):
            yield from found
        elif any(outputs.covers(other, name) and not outputs.covers(its, place) for other, its in places):
            yield Problem(path, f"{output[:80]!r} would be fetched to the same place as another output")


def _check_timer(duration: str) -> None:
    if not 1 <= parse_duration(duration) <= _MAX_TIMER_DAYS * 86400:
        raise InvalidArgument(f"must be from 1s to {_MAX_TIMER_DAYS}d, or left out for no limit")


def _bindings(spec: ax.TaskSpec) -> Iterator[Problem]:
    if len(spec.workspaces) > MAX_BINDINGS:
        yield Problem(("spec", "workspaces"), f"a Task can bind at most {MAX_BINDINGS} Workspaces")
        return
    for index, binding in enumerate(spec.workspaces):
        path: Path = ("spec", "workspaces", index)
        earlier, folder = spec.workspaces[:index], binding_path(binding)
        if not binding.name:
            yield Problem(path, "name is required")
        elif any(other.name == binding.name for other in earlier):
            yield Problem(path, f"workspace {binding.name[:80]!r} is bound twice")
        elif any(binding_path(other) == folder for other in earlier):
            yield Problem(path, f"path {folder[:80]!r} is used by another binding")
        elif not folder.startswith("/"):
            yield Problem(path, f"path {binding.path[:80]!r} must start with '/'")
        else:
            yield from _check((*path, "name"), check_name, binding.name)
            yield from _folder((*path, "path"), folder)


def _folder(path: Path, folder: str) -> Iterator[Problem]:
    """Check that a folder is absolute, or lies within the Workspace's."""
    folder = clean_path(folder)
    if re.search(r"[\x00-\x1f\x7f]", folder):
        yield Problem(path, "must not contain control characters")
    elif folder.split("/")[0] == "..":
        yield Problem(path, f"{folder[:80]!r} leads out of the Workspace's folder")
    elif folder == "/" or any(f"{folder}/".startswith(f"{own}/") for own in _SANDBOX_FOLDERS):
        yield Problem(path, f"{folder[:80]!r} belongs to the sandbox: choose another folder")


def _resources(resources: ax.ResourceReqs) -> Iterator[Problem]:
    for key, parse in (("cpu", parse_cpu), ("memory", parse_size)):
        amounts: dict[str, float] = {}
        for side in ("requests", "limits"):
            if text := getattr(getattr(resources, side), key):
                try:
                    amounts[side] = parse(text)
                except InvalidArgument as error:
                    yield Problem(("spec", "resources", side, key), str(error))
        if 0 < amounts.get("limits", 0) < amounts.get("requests", 0):
            yield Problem(("spec", "resources", "requests", key), "the request is above the limit")


def _workspace(spec: ax.WorkspaceSpec) -> Iterator[Problem]:
    taken: set[str] = set()
    for index, repo in enumerate(spec.git):
        if not repo.repo:
            continue
        path: Path = ("spec", "git", index)
        yield from _url((*path, "repo"), repository_url(repo.repo), ("https", "http", "git"))
        if _BAD_REF.search(repo.branch) or len(repo.branch) > _MAX_REF:
            yield Problem((*path, "branch"), f"{repo.branch[:80]!r} is not a branch, tag or commit")
        if repo.depth < 0:
            yield Problem((*path, "depth"), "must not be negative")
        if repo.HasField("secret_key"):
            yield from _secret((*path, "secretKey"), repo.secret_key)
            if repo.repo.startswith("git://"):
                yield Problem((*path, "repo"), "a repository with a secretKey needs an HTTP(S) URL")
        yield from _folder((*path, "dir"), folder := repository_dir(repo))
        if folder in taken:
            yield Problem(path, f"another repository goes to {folder[:80]!r}: give this one a dir")
        taken.add(folder)
    for index, file in enumerate(spec.files):
        yield from _folder(("spec", "files", index, "path"), posixpath.dirname(file.path))
        yield from _no_nul(("spec", "files", index, "path"), file.path)
        if posixpath.basename(file.path) in ("", ".", ".."):
            yield Problem(("spec", "files", index, "path"), "must name a file")
    for index, command in enumerate(spec.setup.commands):
        yield from _no_nul(("spec", "setup", "commands", index), command)
    yield from _folder(("spec", "skills", "path"), spec.skills.path)
    for index, server in enumerate(spec.mcp.servers):
        yield from _mcp_server(("spec", "mcp", "servers", index), server)
        if not server.endpoint and not server.command:
            yield Problem(("spec", "mcp", "servers", index), "give an endpoint or a command")
    for index, registry in enumerate(spec.mcp.registries):
        for position, server in enumerate(registry.servers):
            yield from _mcp_server(("spec", "mcp", "registries", index, "servers", position), server)


def _mcp_server(path: Path, server: ax.MCPServer) -> Iterator[Problem]:
    if not server.name:
        yield Problem(path, "name is required")
    if server.endpoint:
        yield from _url((*path, "endpoint"), server.endpoint)


def _gateway(spec: ax.GatewaySpec) -> Iterator[Problem]:
    for index, listener in enumerate(spec.listeners):
        if not 1 <= listener.port <= 65535:
            yield Problem(("spec", "listeners", index, "port"), "must be from 1 to 65535")
    if len(spec.egress.allowlist.hosts) > MAX_HOSTS:
        yield Problem(("spec", "egress", "allowlist", "hosts"), f"a Gateway has at most {MAX_HOSTS} hosts")
    for index, rule in enumerate(spec.egress.allowlist.hosts):
        path: Path = ("spec", "egress", "allowlist", "hosts", index)
        if rule.host and not is_host(rule.host):
            yield Problem(
                (*path, "host"),
                f"{rule.host[:80]!r} is not a name, '*.example.com', '*', an address or a CIDR; "
                "leave out the scheme, and give the port as `port`",
            )
        if not 0 <= rule.port <= 65535:
            yield Problem((*path, "port"), "must be from 1 to 65535, or left out for every port")
        yield from _one_of((*path, "approval"), rule.approval, ("required",))
        if rule.approval and not rule.host:
            yield Problem((*path, "host"), "name the host that needs approval")


def _model(spec: ax.ModelSpec) -> Iterator[Problem]:
    yield from _one_of(("spec", "provider"), spec.provider, PROVIDERS)
    yield from _no_nul(("spec", "model"), spec.model)
    if spec.HasField("secret_key"):
        yield from _secret(("spec", "secretKey"), spec.secret_key)
    if spec.base_url:
        yield from _url(("spec", "baseURL"), spec.base_url)


_SPEC_CHECKS: dict[type[Resource], Callable[[Any], Iterator[Problem]]] = {
    ax.Task: _task,
    ax.Workspace: _workspace,
    ax.Gateway: _gateway,
    ax.Model: _model,
}
