"""One build, from its arguments to a named image. Whatever can be refused is, before any step runs."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import IO

from substrate.client import arguments
from substrate.client.arguments import Text
from substrate.client.build import steps
from substrate.client.build.context import Context
from substrate.client.build.execution import Executor
from substrate.client.build.images import Images
from substrate.client.build.inputs import Inputs
from substrate.client.build.plan import Planner
from substrate.client.build.sandbox import Sandboxes
from substrate.client.transport import Transport
from substrate.errors import BuildFailed, Error, InvalidArgument, UnknownUser
from substrate.guest.build import StepError
from substrate.model import image_names
from substrate.model.egress_rules import parse_rules

MAX_SHOWN = 200


class Builder:
    def __init__(
        self,
        transport: Transport,
        atespace: str,
        *,
        egress: Sequence[str] | None,
        memory: int | str | None,
        secrets: Mapping[str, str | bytes] | None,
        on_output: Callable[[bytes], object] | None,
    ) -> None:
        self._transport = transport
        self._egress = arguments.texts(egress, "egress")
        parse_rules(self._egress)
        self._sandboxes = Sandboxes(transport, atespace, {"egress": self._egress, "memory": memory})
        self._images = Images(transport, atespace)
        self._inputs = Inputs(transport, self._sandboxes, self._images, _as_bytes(secrets or {}))
        self._on_output = on_output
        self._is_mid_line = False

    async def build(
        self,
        folder: Text,
        tag: str,
        file: Text | IO[bytes] | IO[str] | None,
        args: Mapping[str, str] | None,
        target: str | None,
        *,
        no_cache: bool,
    ) -> str:
        name = image_names.parse_new_name(arguments.text(tag, "tag"))
        context = await self._transport.run_blocking(partial(Context, folder, file))
        platform = (await self._transport.handshake()).platform
        planner = Planner(context.dockerfile, arguments.environment(args), target, platform)
        for unused in planner.unused_args():
            self._say(f"Warning: no ARG line declares the argument {unused}")
        async with self._images.held():
            stages = await self._plan(context, planner)
            reference = await self._run(context, stages, planner.proxies, no_cache)
            await self._images.name(reference, stages[-1].config, name)
        return image_names.PREFIX + tag.strip().removeprefix(image_names.PREFIX)

    async def _plan(self, context: Context, planner: Planner) -> list[steps.Stage]:
        configs = {}
        for reference, line in planner.images.items():
            self._say(f"Resolving {reference}")
            with _blamed(context, line):
                image = await self._images.pin(reference)
            self._inputs.origins[reference], configs[reference] = image.reference, image.config
        stages = planner.stages(configs)
        await self._transport.run_blocking(partial(self._check_inputs, context, stages))
        return stages

    async def _run(
        self, context: Context, stages: list[steps.Stage], proxies: dict[str, str], no_cache: bool
    ) -> str:
        executor = Executor(self._sandboxes, self._images, self._inputs, self._egress, proxies, self._output)
        count, total = 0, sum(len(stage.steps) for stage in stages)
        for stage in stages:
            reference = self._inputs.origins[stage.base]
            for step in stage.steps:
                count += 1
                self._say(f"[{count}/{total}] {_shortened(step.text)}")
                with _blamed(context, step.line, step.text):
                    reference = await self._step(executor, reference, step, no_cache)
            self._inputs.origins[stage.index] = reference
        return reference

    def _check_inputs(self, context: Context, stages: list[steps.Stage]) -> None:
        for stage in stages:
            for id, line in stage.required_secrets.items():
                with context.dockerfile.at(line):
                    if id not in self._inputs.secrets:
                        raise ValueError(
                            f"the secret {id} is required: give it with --secret id={id},src=FILE"
                        )
            for step in stage.steps:
                for source in step.sources:
                    if isinstance(source, steps.Files) and source.origin is None:
                        with context.dockerfile.at(step.line):
                            self._inputs.selections[source] = context.select(source)

    async def _step(self, executor: Executor, parent: str, step: steps.Step, no_cache: bool) -> str:
        began = time.monotonic()
        try:
            if not no_cache and (image := await executor.cached(parent, step)):
                self._say("Cached")
                return image
            image = await executor.execute(parent, step)
        finally:
            self._inputs.end_step()
        self._say(f"Done in {time.monotonic() - began:.1f} s")
        return image

    def _say(self, line: str) -> None:
        self._output(b"\n" * self._is_mid_line + f"{line}\n".encode(errors="replace"))

    def _output(self, data: bytes) -> None:
        self._is_mid_line = not data.endswith(b"\n")
        if self._on_output:
            self._on_output(data)


@contextmanager
def _blamed(context: Context, line: int, text: str = "") -> Iterator[None]:
    """Put the line into an error's message. A fault of the platform keeps its class."""
    place = f"{context.dockerfile.name}:{line}"
    try:
        yield
    except (StepError, UnknownUser) as error:
        raise BuildFailed(
            f"{place}: {_shortened(text)} failed: {error}", line=line, reason=str(error)
        ) from None
    except Error as error:
        error.args = (f"{place}: {error}",)
        raise


def _shortened(text: str) -> str:
    return text if len(text) <= MAX_SHOWN else f"{text[:MAX_SHOWN]}..."


def _as_bytes(secrets: Mapping[str, str | bytes]) -> dict[str, bytes]:
    if not isinstance(secrets, Mapping) or not all(
        isinstance(each, str | bytes) for each in secrets.values()
    ):
        raise InvalidArgument("secrets must be a dict of strings or bytes")
    return {id: value.encode() if isinstance(value, str) else value for id, value in secrets.items()}
