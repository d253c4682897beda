"""What one actor may answer, given all that it was told and all that was acknowledged. No I/O."""

from __future__ import annotations

from dataclasses import dataclass, field, replace


class Violation(AssertionError):
    """A guarantee was broken."""


@dataclass
class History:
    """The actor's state is a list of words, each of which is sent once."""

    name: str
    words: list[str] = field(default_factory=list)  # As last seen.
    durable: int = 0  # So many of them are in an acknowledged snapshot.
    unsure: set[str] = field(default_factory=set)  # Sent, and never seen.
    rollbacks: int = 0
    warnings: int = 0  # `RolledBack` errors since it was last seen.

    def sent(self, word: str) -> None:
        self.unsure.add(word)

    def warned(self) -> None:
        self.warnings += 1

    def saved(self) -> None:
        if not self.warnings:  # Otherwise what was saved is some older state.
            self.durable = len(self.words)

    def forked(self, name: str) -> History:
        """Of a child that was acknowledged, with no warning before it."""
        return replace(self, name=name, words=[*self.words], unsure={*self.unsure}, rollbacks=0)

    def seen(self, word: str, ram: list[str], file: list[str], rollbacks: int) -> None:
        """The reply to `word`."""
        kept = next(
            (n for n, (old, new) in enumerate(zip(self.words, ram, strict=False)) if old != new),
            min(len(self.words), len(ram)),
        )
        added, losses = ram[kept:], rollbacks - self.rollbacks
        for broken, promise in (
            (ram != file, f"its RAM and its file disagree: the file ends {file[-5:]}"),
            (losses < 0, "a copy from before a rollback replied"),
            (kept < self.durable, "an acknowledged snapshot was lost"),
            (kept < len(self.words) and not losses, "it went back to older state in silence"),
            (not self.unsure.issuperset(added), "work that was lost, or never sent, has appeared"),
            (len(set(ram)) < len(ram), "a request was carried out twice"),
            (word not in added, "the reply is to another request"),
            (losses > 0 and not self.warnings, "the handle was not told of a rollback"),
            (self.warnings > losses, "the handle was told of more rollbacks than there were"),
        ):
            if broken:
                raise Violation(f"{self.name}: {promise}. It ended {self.words[-5:]}, and now {ram[-5:]}")
        self.unsure.difference_update(added)
        self.words, self.rollbacks, self.warnings = ram, rollbacks, 0
