"""A template's build, from its request until its tags are set. Only this server knows its progress."""

from __future__ import annotations

import asyncio
import io
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec

from ax_api.e2b.templates import catalog
from ax_api.e2b.templates.recipe import BASE_STEP, LAST_STEP, Recipe, Step
from ax_api.e2b.templates.uploads import Uploads
from ax_api.e2b.web import as_failure
from substrate import aio
from substrate.errors import BuildFailed, Error, NotFound
from substrate.model import image_names, specs

EGRESS = ["*"]  # As on E2B, a build reaches the internet.
MAX_LOG_LINES, MAX_LINE_BYTES, TAIL_LINES = 20_000, 2000, 10
READY_SECONDS, READY_POLL_SECONDS = 600, 0.2


class Start(msgspec.Struct, rename="camel"):
    from_image: str | None = None
    from_template: str | None = None
    from_image_registry: dict[str, Any] | None = None
    force: bool | None = None
    steps: list[Step] = []
    start_cmd: str | None = None
    ready_cmd: str | None = None


@dataclass
class Build:
    name: str
    tags: list[str]
    cpus: int | None
    memory_mib: int | None
    id: str = field(default_factory=lambda: str(uuid.uuid4()))
    status: str = "waiting"  # Then building, and at last ready or error.
    is_started: bool = False
    reason: dict[str, str] | None = None
    log: list[tuple[float, str]] = field(default_factory=list)
    created_at: float = field(default_factory=time.time)
    changed_at: float = field(default_factory=time.time)
    _partial_line: bytes = b""
    _tail: list[str] = field(default_factory=list)
    _step: str = BASE_STEP

    @property
    def is_running(self) -> bool:
        return self.is_started and self.status in ("waiting", "building")

    async def run(
        self, client: aio.Client, start: Start, uploads: Uploads, permits: asyncio.Semaphore
    ) -> None:
        try:
            async with permits:
                self.status = "building"
                await self._build(client, start, uploads)
            self.status = "ready"
        except Exception as error:
            self._write(b"\n")
            self.status = "error"
            self.reason = {"message": "\n".join([str(as_failure(error)), *self._tail]), "step": self._step}
        self.changed_at = time.time()

    async def _build(self, client: aio.Client, start: Start, uploads: Uploads) -> None:
        recipe = await _begin(client, start)
        for number, step in enumerate(start.steps, 1):
            self._step = str(number)
            recipe.add(number, step)
        self._step = LAST_STEP
        labels = {
            catalog.BUILD: self.id,
            catalog.CWD: recipe.cwd,
            catalog.CPUS: str(self.cpus or ""),
            catalog.MEMORY: str(self.memory_mib or ""),
            catalog.STARTED: "yes" if start.start_cmd else "",
        }
        unfinished = f"{catalog.UNFINISHED}:{self.id}"
        try:
            with uploads.context(client.atespace, recipe.uploads) as context:
                await client.build(
                    context,
                    unfinished,
                    dockerfile=io.StringIO(recipe.finish(labels)),
                    egress=EGRESS,
                    memory=max((self.memory_mib or 0) << 20, specs.DEFAULT_MEMORY_LIMIT),
                    no_cache=bool(start.force),
                    on_output=self._write,
                )
        except BuildFailed as error:
            self._step = recipe.step_at(error.line)
            raise BuildFailed(f"step {self._step} failed: {error.reason}") from None
        try:
            built = catalog.Tagged.of(await client.image(unfinished))
            if start.start_cmd or start.ready_cmd:
                await self._start(client, built, recipe, start)
            await catalog.assign(client, built.image, self.name, self.tags)
        finally:
            with suppress(Error):
                await catalog.remove(client, [catalog.Tagged.of(await client.image(unfinished))])

    async def _start(self, client: aio.Client, built: catalog.Tagged, recipe: Recipe, start: Start) -> None:
        """Run the start command until it is ready, and save the sandbox with it running."""
        image = built.image.reference
        async with await client.create(
            image=image, egress=EGRESS, ttl=2 * READY_SECONDS, **built.limits
        ) as box:
            cwd, deadline = recipe.cwd or None, time.monotonic() + READY_SECONDS
            process = await box.start(recipe.command(start.start_cmd or "true"), cwd=cwd)
            offsets = (0, 0)
            while True:
                ready = await box.exec(
                    recipe.command(start.ready_cmd or "true"), cwd=cwd, timeout=READY_SECONDS
                )
                output = await process.read(*offsets)
                offsets = (output.stdout_offset, output.stderr_offset)
                self._write(output.stdout + output.stderr)
                if output.exit_code:
                    raise BuildFailed(f"the start command failed: exit code {output.exit_code}")
                if not ready.exit_code:
                    break
                if time.monotonic() > deadline:
                    raise BuildFailed(f"the ready command did not succeed within {READY_SECONDS} s")
                await asyncio.sleep(READY_POLL_SECONDS)
            if built.started:
                await box.save_template(built.started)

    def _write(self, data: bytes) -> None:
        *lines, rest = (self._partial_line + data).split(b"\n")
        self._partial_line = rest[:MAX_LINE_BYTES]
        for line in filter(None, lines):
            text = line[:MAX_LINE_BYTES].decode(errors="replace")
            self._tail = [*self._tail, text][-TAIL_LINES:]
            if len(self.log) <= MAX_LOG_LINES:
                self.log.append((time.time(), text if len(self.log) < MAX_LOG_LINES else "The log is full"))


async def _begin(client: aio.Client, start: Start) -> Recipe:
    if start.from_template and (parent := await catalog.find(client, start.from_template)):
        recipe = Recipe(parent.image.reference, parent.image.config.env)
        if parent.label(catalog.BUILD):
            recipe.user = parent.image.config.user
            if cwd := parent.label(catalog.CWD):
                recipe.add(0, Step("WORKDIR", [cwd.replace("$", "\\$")]))
            return recipe
    elif start.from_template and start.from_template != "base":
        raise NotFound(f"the template {start.from_template[:200]!r} does not exist")
    else:
        image = start.from_image or image_names.PREFIX + image_names.BASE
        recipe = Recipe(image, (await client.pull_image(image)).config.env)
    recipe.prepare()
    return recipe
