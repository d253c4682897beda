"""Decides which stages a build needs, and in which order. No I/O."""

from __future__ import annotations

import graphlib
from collections.abc import Mapping

from substrate.client.build.dockerfile import Dockerfile, flag, flags, mounts
from substrate.client.build.instructions import Interpreter
from substrate.client.build.steps import Stage
from substrate.client.build.variables import Variables
from substrate.errors import InvalidArgument
from substrate.model.image_names import OWN_LABELS
from substrate.proto import control_pb2 as pb

_ARCHITECTURES = {"x86_64": "amd64", "x86-64": "amd64", "aarch64": "arm64"}


class Planner:
    """`images` says which images the target needs. Given their settings, `stages` gives the steps."""

    def __init__(
        self, dockerfile: Dockerfile, args: Mapping[str, str], target: str | None, platform: str
    ) -> None:
        self._dockerfile, self._platform = dockerfile, platform
        self._globals = Variables.before_stages(dockerfile.escape, args, platform)
        for instruction in dockerfile.arguments:
            with dockerfile.at(instruction.start_line):
                self._globals.declare(instruction.args)
        self._indexes = {stage.name: index for index, stage in enumerate(dockerfile.stages) if stage.name}
        if target and target.lower() not in self._indexes:
            known = ", ".join(self._indexes) or "none"
            raise InvalidArgument(f"{dockerfile.name} has no stage named {target!r}. Its names: {known}")
        self._target = self._indexes[target.lower()] if target else len(dockerfile.stages) - 1
        self.images: dict[str, int] = {}  # With the first line that needs each.
        self._needs: dict[int, set[int]] = {}
        self._visit(self._target)
        try:
            self._order = list(graphlib.TopologicalSorter(self._needs).static_order())
        except graphlib.CycleError as error:
            with dockerfile.at(dockerfile.stages[error.args[1][0]].start.start_line):
                raise ValueError("this stage needs its own files") from None

    def stages(self, configs: Mapping[str, pb.ImageConfig]) -> list[Stage]:
        """Each after those that it needs, so the target is the last."""
        done: dict[int, Interpreter] = {}
        for index in self._order:
            text, base = self._dockerfile.stages[index], self._base(index)
            config = pb.ImageConfig()
            if isinstance(base, int):
                config.CopyFrom(done[base].stage.config)
                variables = self._globals.for_stage(done[base].variables.values)
            else:
                config.CopyFrom(configs[base])
                for label in [each for each in config.labels if each.startswith(OWN_LABELS)]:
                    del config.labels[label]
                variables = self._globals.for_stage(config.env)
            with self._dockerfile.at(text.start.start_line):
                if config.on_build:
                    raise ValueError(f"{base} has ONBUILD instructions, which are not supported")
            done[index] = Interpreter(Stage(index, base, config), variables, self._origin)
            for instruction in text.instructions:
                with self._dockerfile.at(instruction.start_line):
                    done[index].add(instruction)
            done[index].finish()
        return [interpreter.stage for interpreter in done.values()]

    @property
    def proxies(self) -> dict[str, str]:
        return self._globals.proxies

    def unused_args(self) -> list[str]:
        """Those that no ARG line declares, which are probably misspelled."""
        lines = [*self._dockerfile.arguments]
        lines += [each for stage in self._dockerfile.stages for each in stage.instructions]
        declared = {word.partition("=")[0] for line in lines if line.name == "ARG" for word in line.args}
        return sorted(self._globals.given.keys() - declared - self._globals.proxies.keys())

    def _visit(self, index: int) -> None:
        if index in self._needs:
            return
        text, needs = self._dockerfile.stages[index], self._needs.setdefault(index, set())
        origins = [(self._base(index), text.start.start_line)]
        for instruction in text.instructions:
            names = flags(instruction, "from") + [m["from"] for m in mounts(instruction) if "from" in m]
            with self._dockerfile.at(instruction.start_line):
                origins += [(self._origin(name), instruction.start_line) for name in names]
        for origin, line in origins:
            if isinstance(origin, int):
                needs.add(origin)
                self._visit(origin)
            else:
                self.images.setdefault(origin, line)

    def _base(self, index: int) -> int | str:
        start = self._dockerfile.stages[index].start
        with self._dockerfile.at(start.start_line):
            if wanted := self._globals.word(flag(start, "platform")):
                system, _, rest = wanted.lower().rpartition("linux/")
                architecture = rest.partition("/")[0]
                if system or f"linux/{_ARCHITECTURES.get(architecture, architecture)}" != self._platform:
                    raise ValueError(f"--platform={wanted} is not supported: the cluster is {self._platform}")
            if not (name := self._globals.word(start.args[0])):
                raise ValueError(f"the image's name, {start.args[0]}, is empty")
        return found if (found := self._indexes.get(name.lower(), index)) < index else name

    def _origin(self, written: str) -> int | str:
        """The stage or image that a `from` names."""
        if not (name := self._globals.word(written)):
            raise ValueError(f"from={written} is empty. It can use only the ARGs before the first FROM")
        if not name.isdecimal():
            return self._indexes.get(name.lower(), name)
        if int(name) >= len(self._dockerfile.stages):
            raise ValueError(f"there is no stage {name}")
        return int(name)
