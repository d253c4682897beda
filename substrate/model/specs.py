"""An actor's specification: its defaults, its limits and what makes it invalid. No I/O."""

from __future__ import annotations

import math
import posixpath
import re

import msgspec

from substrate.errors import InvalidArgument
from substrate.model import access
from substrate.model.units import MAX_PRIORITY, format_size
from substrate.proto.control_pb2 import ActorSpec

WORKSPACE = "/workspace"
METADATA_PORT = 7979
DEFAULT_MEMORY_LIMIT = 2 << 30
MIN_MEMORY_LIMIT = 32 << 20
DEFAULT_MEMORY_REQUEST = 32 << 20
MAX_SPEC_BYTES = 2 << 20
MAX_PATH_BYTES = 4095
MAX_LAYERS = 32
MAX_START_SECONDS = 500
MAX_ARGUMENT_BYTES = (128 << 10) - 1  # Linux's limit for one argument or variable.
MAX_ESCAPED_BYTES = 3 << 20  # They reach the guest as JSON, in one frame.
SANDBOX_CLASSES = ("gvisor",)
PYTHON = "python"  # The class of actors that are spawned, not created from a spec.
STATE_LOSS_POLICIES = ("", "resume", "stop", "stop-if-reached")
RESERVED_FOLDERS = ("/.ax", "/dev", "/proc", "/sys")
BOOT_FIELDS = (  # They shape a RAM image. The number of CPUs is part of one.
    *("image_digest", "command", "env", "secret_env", "cwd", "job"),
    *("port", "metadata_port", "persist", "seeds", "cpu", "user", "for_image"),
)

# Offered by workers that can do these things.
CPU_LIMITS, IMAGE_USERS = "cpu-limits", "image-users"


def layer_paths(spec: ActorSpec) -> list[str]:
    return sorted({*([] if spec.for_image else [WORKSPACE]), *spec.persist, *spec.seeds})


def memory_limit(spec: ActorSpec) -> int:
    return spec.memory or max(DEFAULT_MEMORY_LIMIT, spec.memory_request)


def memory_request(spec: ActorSpec) -> int:
    """What placement sets aside at least. An actor that is seen to use more counts for more."""
    return spec.memory_request or DEFAULT_MEMORY_REQUEST


def metadata_port(spec: ActorSpec) -> int | None:
    return None if spec.metadata_port < 0 else spec.metadata_port or METADATA_PORT


def is_server(spec: ActorSpec) -> bool:
    return bool(spec.command and spec.port and not spec.job)


def runs_unprompted(spec: ActorSpec) -> bool:
    return bool(spec.command) and not is_server(spec)


def seed_snapshots(spec: ActorSpec) -> tuple[str, ...]:
    return tuple(sorted({seed.id for seed in spec.seeds.values()}))


def overlay(template: ActorSpec, overrides: ActorSpec) -> ActorSpec:
    """Apply overrides to a template. Maps merge by key; any other field that is set replaces its own."""
    merged = ActorSpec()
    merged.CopyFrom(template)
    for field in ("command", "persist"):
        if getattr(overrides, field):
            merged.ClearField(field)
    for field in ("egress", "models", "repositories"):
        if getattr(overrides.access, field):
            del getattr(merged.access, field)[:]
    if overrides.image:
        merged.ClearField("image_digest")
    merged.MergeFrom(overrides)
    return merged


def boots_alike(first: ActorSpec, second: ActorSpec) -> bool:
    """Whether a RAM image taken under one spec is valid under the other."""
    alike = all(getattr(first, field) == getattr(second, field) for field in BOOT_FIELDS)
    return alike and access.variables(first) == access.variables(second)


def normalize(spec: ActorSpec) -> None:
    """Check the spec, and put its class and paths in their one spelling."""
    if spec.ByteSize() > MAX_SPEC_BYTES:
        raise InvalidArgument(f"the actor's settings are over the limit of {format_size(MAX_SPEC_BYTES)}")
    spec.sandbox_class = spec.sandbox_class or SANDBOX_CLASSES[0]
    if spec.sandbox_class == PYTHON or spec.HasField("python"):
        raise InvalidArgument("a Python actor is made by `client.spawn`, and its settings cannot change")
    if spec.sandbox_class not in SANDBOX_CLASSES:
        raise InvalidArgument(f"there is no sandbox class {spec.sandbox_class!r}")
    if spec.on_state_loss not in STATE_LOSS_POLICIES:
        raise InvalidArgument(f"on_state_loss must be one of {', '.join(STATE_LOSS_POLICIES[1:])}")
    if not all(
        re.fullmatch("([0-9a-f]{64})?", digest) for digest in (spec.image_digest, spec.runtime_digest)
    ):
        raise InvalidArgument("an image's digest is 64 hexadecimal digits")
    check_process(list(spec.command), dict(spec.env) | dict.fromkeys(spec.secret_env, ""), spec.cwd)
    check_user(spec.user)
    check_port(spec.port)
    if (check_seconds(spec.start_timeout, "start_timeout") or 0) > MAX_START_SECONDS:
        raise InvalidArgument(f"start_timeout is at most {MAX_START_SECONDS} seconds")
    check_port(max(spec.metadata_port, 0))
    _check_resources(spec)
    check_priority(spec.priority)
    access.check(spec.access)
    if spec.cwd:
        spec.cwd = posixpath.normpath(posixpath.join(WORKSPACE, spec.cwd))
    spec.persist[:] = sorted({_layer_path(path) for path in spec.persist} - {WORKSPACE})
    for path in spec.seeds:
        if path != _layer_path(path):
            raise InvalidArgument(f"write the seeded folder {path!r} as {_layer_path(path)!r}")
    if len(layer_paths(spec)) > MAX_LAYERS:
        raise InvalidArgument(f"an actor keeps at most {MAX_LAYERS} folders")


def check_process(command: list[str], env: dict[str, str], cwd: str) -> None:
    if command and not command[0]:
        raise InvalidArgument("the command's first word is empty")
    for name in env:
        if not name or "=" in name:
            raise InvalidArgument(f"{name[:80]!r} cannot be the name of an environment variable")
    for text in (*command, *(f"{name}={value}" for name, value in env.items()), cwd):
        if "\0" in text:
            raise InvalidArgument("a command, variable or folder cannot hold a NUL character")
        if len(text.encode()) > MAX_ARGUMENT_BYTES:
            raise InvalidArgument(
                f"the argument or variable that starts {text[:40]!r} is over the limit of 128 KiB"
            )
    if len(msgspec.json.encode([command, env])) > MAX_ESCAPED_BYTES:
        raise InvalidArgument(
            "with their control characters escaped, the command and variables are over 3 MiB"
        )


def check_path(path: str) -> str:
    if not path or "\0" in path:
        raise InvalidArgument("a path cannot be empty or hold a NUL character")
    if len(path.encode()) > MAX_PATH_BYTES:
        raise InvalidArgument(
            f"the path that starts {path[:40]!r} is over the limit of {MAX_PATH_BYTES} bytes"
        )
    return path


def check_user(user: str) -> str:
    """Check the form alone. Only the sandbox knows which names it has."""
    if user and not re.fullmatch(r"[^:\s\0]{1,256}(:[^:\s\0]{1,256})?", user):
        raise InvalidArgument(f"{user[:80]!r} is not a user: give a name, or UID[:GID]")
    return user


def check_port(port: int) -> None:
    if not 0 <= port <= 65535:
        raise InvalidArgument(f"{port} is not a port: use 1 to 65535")


def check_priority(priority: int) -> None:
    if abs(priority) > MAX_PRIORITY:
        raise InvalidArgument(f"a priority is from -{MAX_PRIORITY} to {MAX_PRIORITY}, not {priority}")


def check_seconds(seconds: float, what: str) -> float | None:
    if not (math.isfinite(seconds) and seconds >= 0):
        raise InvalidArgument(f"{what} must be a number of seconds, not {seconds}")
    return seconds or None


def _check_resources(spec: ActorSpec) -> None:
    if not all(
        math.isfinite(amount) and amount >= 0 for amount in (spec.cpu, spec.cpu_request, spec.memory_request)
    ):
        raise InvalidArgument("amounts of CPU and memory cannot be negative")
    if spec.memory and spec.memory < MIN_MEMORY_LIMIT:
        raise InvalidArgument(
            f"a memory limit of {format_size(spec.memory)} is too small: "
            f"the least is {format_size(MIN_MEMORY_LIMIT)}"
        )
    if spec.memory_request > memory_limit(spec):
        raise InvalidArgument("the memory request is above the memory limit")


def _layer_path(path: str) -> str:
    if not path.startswith("/") or "\0" in path:
        raise InvalidArgument(f"the kept folder {path!r} must be an absolute path")
    clean = posixpath.normpath("/" + path.lstrip("/"))
    if clean == "/" or any(f"{clean}/".startswith(f"{reserved}/") for reserved in RESERVED_FOLDERS):
        raise InvalidArgument(f"{path!r} cannot be a kept folder")
    return clean
