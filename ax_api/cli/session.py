"""The global flags, and the connection that they describe.

A command takes `@pass_session` and calls `session.control.GetCluster(...)`. The stubs send the token. A call
with one request and one reply has a deadline, and raises its `substrate.Error`; a stream does that inside
`session.calls()`. gRPC is imported on first use, so that `ax` starts quickly.
"""

from __future__ import annotations

import functools
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar, cast

import click

from substrate.model.names import check_atespace

if TYPE_CHECKING:
    import grpc

    from ax_api.proto.ax_pb2_grpc import AXExtensionsStub, AXStub, AXTeamStub
    from substrate.client.endpoint import Endpoint
    from substrate.proto.control_pb2_grpc import ControlStub

# Deadlines in seconds: the default, for calls that only touch records, and that for a wait for a sandbox.
QUICK = 15
SLOW = 300
CALLS_AT_ONCE = 16
CLEAN_UP_SECONDS = 2
UPSTREAM_NAMESPACE = "ax-system"

Item = TypeVar("Item")
Result = TypeVar("Result")
AnyCommand = TypeVar("AnyCommand", bound=click.Command)


class Session:
    def __init__(self) -> None:
        self.flags: dict[str, str] = {}

    @staticmethod
    def of(ctx: click.Context) -> Session:
        return ctx.find_root().ensure_object(Session)

    @property
    def atespace(self) -> str:
        return check_atespace(self.flags.get("atespace", ""))

    @property
    def chosen_atespace(self) -> str:
        """The atespace that the command line names, or empty."""
        return self.atespace if "atespace" in self.flags else ""

    @functools.cached_property
    def endpoint(self) -> Endpoint:
        from substrate.client.endpoint import Endpoint

        # Ignoring either flag could aim a command at something other than what its user meant.
        if "context" in self.flags and not (self.flags.get("server") or os.environ.get("AX_SERVER")):
            raise click.ClickException(
                "--context names a Kubernetes cluster, which ax does not use: choose the server with "
                "--server or AX_SERVER"
            )
        if (namespace := self.flags.get("namespace", UPSTREAM_NAMESPACE)) != UPSTREAM_NAMESPACE:
            raise click.ClickException(
                f"-n names a Kubernetes namespace, which ax does not use: did you mean -a {namespace}?"
            )
        return Endpoint.find(self.flags.get("server"))

    @functools.cached_property
    def channel(self) -> grpc.Channel:
        from substrate.client.endpoint import WithMetadata

        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, _interrupt)
        channel: Any = WithMetadata(self.endpoint.channel(), self.endpoint.metadata)
        plain = channel.unary_unary

        def unary_unary(*args: Any, **kwargs: Any) -> Callable[..., Any]:
            return self.calls()(functools.partial(plain(*args, **kwargs), timeout=QUICK))

        channel.unary_unary = unary_unary
        return cast("grpc.Channel", channel)

    @functools.cached_property
    def control(self) -> ControlStub:
        from substrate.proto.control_pb2_grpc import ControlStub

        return ControlStub(self.channel)

    @functools.cached_property
    def ax(self) -> AXStub:
        from ax_api.proto.ax_pb2_grpc import AXStub

        return AXStub(self.channel)

    @functools.cached_property
    def extensions(self) -> AXExtensionsStub:
        from ax_api.proto.ax_pb2_grpc import AXExtensionsStub

        return AXExtensionsStub(self.channel)

    @functools.cached_property
    def team(self) -> AXTeamStub:
        from ax_api.proto.ax_pb2_grpc import AXTeamStub

        return AXTeamStub(self.channel)

    def map(self, call: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
        """`call` for each item, with several in progress at once. The results come in order."""
        if len(items) < 2:
            yield from map(call, items)
            return
        from concurrent.futures import ThreadPoolExecutor

        _ = self.channel  # Only the main thread can open it.
        threads = ThreadPoolExecutor(CALLS_AT_ONCE)
        try:
            yield from threads.map(call, items)
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    @contextmanager
    def calls(self) -> Iterator[None]:
        """A context in which a failed gRPC call raises its `substrate.Error`."""
        import grpc

        try:
            yield
        except grpc.RpcError as error:
            raise self.endpoint.translate(error) from error


pass_session = click.make_pass_decorator(Session, ensure=True)


def _interrupt(*_: object) -> None:
    """Handle Ctrl-C. It can leave gRPC's locks held, so the clean-up gets only a moment."""
    signal.signal(signal.SIGALRM, lambda *_: os._exit(128 + signal.SIGINT))
    signal.alarm(CLEAN_UP_SECONDS)
    raise KeyboardInterrupt


def _remember(ctx: click.Context, flag: click.Parameter, value: str | None) -> None:
    if value == "" and not ctx.resilient_parsing:  # An unset shell variable must not mean the default.
        raise click.BadParameter("it is empty")
    if value is not None:
        Session.of(ctx).flags[str(flag.name)] = value


_GLOBAL_FLAGS = [
    click.Option(names, metavar=metavar, help=text, hidden=not text, expose_value=False, callback=_remember)
    for names, metavar, text in (
        (["-a", "--atespace"], "NAME", "The atespace.  [default: default]"),
        (["--server"], "ADDRESS", "HOST:PORT or https://HOST:PORT.  [default: AX_SERVER, else AX_HOME's]"),
        (["--context"], "NAME", ""),
        (["-n", "--namespace"], "NAME", ""),
    )
]


def add_global_flags(command: AnyCommand) -> AnyCommand:
    """Let the command and its subcommands take each global flag whose spelling they do not use."""
    taken = {spelling for parameter in command.params for spelling in parameter.opts}
    command.params += [flag for flag in _GLOBAL_FLAGS if taken.isdisjoint(flag.opts)]
    for subcommand in getattr(command, "commands", {}).values():
        add_global_flags(subcommand)
    return command
