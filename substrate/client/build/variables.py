"""The ARG and ENV values that a Dockerfile's line can use."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from e2b_dockerfile_utils import ShellLex

_PROXY = re.compile("(https?|ftp|no|all)_proxy", re.IGNORECASE)


@dataclass
class Variables:
    escape: str
    given: Mapping[str, str]  # The build's arguments.
    values: dict[str, str]
    defaults: Mapping[str, str] = field(default_factory=dict)  # From the ARGs before the first FROM.

    @classmethod
    def before_stages(cls, escape: str, given: Mapping[str, str], platform: str) -> Variables:
        system, architecture = platform.split("/")
        facts = {"PLATFORM": platform, "OS": system, "ARCH": architecture, "VARIANT": ""}
        known = {side + name: value for side in ("BUILD", "TARGET") for name, value in facts.items()}
        return cls(escape, given, known, known)

    def for_stage(self, inherited: Mapping[str, str]) -> Variables:
        return Variables(self.escape, self.given, dict(inherited), self.values)

    @property
    def proxies(self) -> dict[str, str]:
        """The arguments that reach every RUN with no ARG line."""
        return {name: value for name, value in self.given.items() if _PROXY.fullmatch(name)}

    def declare(self, words: Iterable[str]) -> None:
        """Carry out an ARG line."""
        for name, equals, default in (word.partition("=") for word in words):
            if not name:
                raise ValueError("an ARG needs a name")
            if name in self.given:
                self.values[name] = self.given[name]
            elif equals:
                self.values[name] = self.word(default)
            elif name in self.defaults:
                self.values[name] = self.defaults[name]

    def word(self, text: str) -> str:
        return ShellLex(self.escape, env=self.values, skip_unset_env=False).process_word(text)

    def document(self, text: str) -> str:
        """A heredoc's content, in which quotes are plain text and a backslash guards only `$` and itself."""
        guarded = re.sub(r"\\(.)", lambda m: m[0] if m[1] in "$\\" else "\\" + m[0], text, flags=re.DOTALL)
        lexer = ShellLex("\\", skip_process_quotes=True, env=self.values, skip_unset_env=False)
        return lexer.process_word(guarded)
