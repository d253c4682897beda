"""Carries out one step in a sandbox, unless the cache has its result."""

from __future__ import annotations

import dataclasses
import itertools
import json
from collections.abc import Callable, Sequence

from substrate.client.build import steps
from substrate.client.build.images import Images, cache_key
from substrate.client.build.inputs import Inputs
from substrate.client.build.sandbox import Sandboxes, StepSandbox, explain
from substrate.errors import Missing
from substrate.guest.build import StepError


@dataclasses.dataclass
class Executor:
    sandboxes: Sandboxes
    images: Images
    inputs: Inputs
    egress: Sequence[str]
    proxies: dict[str, str]  # They change how a step reaches the network, and not what it makes.
    output: Callable[[bytes], object]

    async def cached(self, parent: str, step: steps.Step) -> str | None:
        key = await self._key(parent, step)
        return await self.images.cached(key) or await self.images.cached(self._under_these_rules(key))

    async def execute(self, parent: str, step: steps.Step) -> str:
        """The reference of `parent` with the step's layer. Raises StepError if the step fails."""
        was_refused = False
        if isinstance(step.action, steps.Run):
            image, was_refused = await self._run(parent, step, step.action)
        else:
            image = await self._copy(parent, step, step.action)
        key = await self._key(parent, step)
        # `apt-get update` succeeds with no network. That result must not outlast a fix of the rules.
        return await self.images.remember(self._under_these_rules(key) if was_refused else key, image)

    async def _key(self, parent: str, step: steps.Step) -> str:
        identities = [await self.inputs.identity(source) for source in step.sources]
        # Of a secret, only whether it is given counts.
        secrets = [source.id for source in step.sources if isinstance(source, steps.Secret)]
        secrets += step.action.secret_env.values() if isinstance(step.action, steps.Run) else ()
        given = [name in self.inputs.secrets for name in secrets]
        kinds = [type(source).__name__ for source in step.sources]
        return cache_key(parent, step.folders, step.action, kinds, identities, given)

    def _under_these_rules(self, key: str) -> str:
        return cache_key(key, sorted(self.egress))

    async def _copy(self, parent: str, step: steps.Step, copy: steps.Copy | None) -> str:
        members = [await self.inputs.members(source) for source in step.sources]
        async with self.sandboxes.open(parent) as sandbox:
            await _make_folders(sandbox, step)
            if copy:
                options = {"destination": copy.destination, "owner": copy.owner, "mode": copy.mode}
                unpacked = [
                    isinstance(source, steps.Files) if copy.unpack is None else copy.unpack
                    for source in copy.sources
                ]
                for unpack, group in itertools.groupby(zip(unpacked, members, strict=True), lambda x: x[0]):
                    files = itertools.chain.from_iterable([each for _, each in group])
                    await sandbox.helper("place", files, None, unpack=unpack, **options)
            return await sandbox.commit()

    async def _run(self, parent: str, step: steps.Step, run: steps.Run) -> tuple[str, bool]:
        """Also says whether the egress rules refused anything."""
        secrets = self.inputs.secrets
        mounts = [
            (mount, await self.inputs.members(mount.source))
            for mount in run.mounts
            if not isinstance(mount.source, steps.Secret) or mount.source.id in secrets
        ]
        env = self.proxies | run.env
        env |= {name: _as_text(id, secrets[id]) for name, id in run.secret_env.items() if id in secrets}
        mounted, caches = [], []
        async with self.sandboxes.open(parent, network=run.network) as sandbox:
            await _make_folders(sandbox, step)
            for mount, files in mounts:
                is_folder = mount.source is None or isinstance(mount.source, steps.Cache)
                options = {"target": mount.target, "owner": mount.owner, "mode": mount.mode}
                reply = await sandbox.helper("mount", files, None, is_folder=is_folder, **options)
                mounted.append((mount.source, json.loads(reply)))
            try:
                exit_code = await self._command(sandbox, run, env)
            except Missing:  # It did not start. As in Docker, a working directory that is gone is made anew.
                await sandbox.helper("make_folders", folders=[(run.cwd, "")])
                exit_code = await self._command(sandbox, run, env)
            refusals = await sandbox.refusals() if run.network else []
            if exit_code:
                raise StepError(f"exit code {exit_code}{explain(refusals)}")
            if refusals:
                self.output(f"Warning: the step succeeded, but:{explain(refusals)}\n".encode())
            # From the inside out, so that no cache keeps a secret or another mount that lay within it.
            for source, place in reversed(mounted):
                if isinstance(source, steps.Cache):
                    packed = await self.inputs.capture(sandbox, "pack_cache", target=place["target"])
                    caches.append((source, packed))
                await sandbox.helper("unmount", **place)
            image = await sandbox.commit([place["target"] for _, place in mounted])
        for cache, packed in caches:
            await self.inputs.save_cache(cache, packed)
        return image, bool(refusals)

    async def _command(self, sandbox: StepSandbox, run: steps.Run, env: dict[str, str]) -> int:
        done = await sandbox.actor.exec(
            run.command,
            env=env,
            user=run.user or "0",
            cwd=run.cwd,
            on_stdout=self.output,
            on_stderr=self.output,
            max_output=1,
        )
        return done.exit_code


async def _make_folders(sandbox: StepSandbox, step: steps.Step) -> None:
    if step.folders:
        await sandbox.helper("make_folders", folders=step.folders)


def _as_text(id: str, secret: bytes) -> str:
    try:
        return secret.decode()
    except UnicodeDecodeError:
        raise StepError(f"the secret {id} is not UTF-8 text, so it cannot be a variable") from None
