"""Shows the actor's id in a file, from which running programs learn that they are now in a fork."""

from __future__ import annotations

import os
from contextlib import suppress

from . import limits
from .paths import ACTOR_ID, FOLDER


class Identity:
    def __init__(self) -> None:
        self._shown, self._memory = b"", 0

    def show(self, actor: str) -> None:
        """Write the id in place and at once, for programs that hold the file open, map it or watch it."""
        if (line := f"{actor}\n".encode()) == self._shown:
            return
        with suppress(OSError):  # Root in the sandbox may have put something in its way.
            if not os.path.isdir(FOLDER):
                os.makedirs(FOLDER, 0o755, exist_ok=True)
            file = os.open(ACTOR_ID, os.O_WRONLY | os.O_CREAT, 0o444)
            try:
                os.write(file, line)
            finally:
                os.close(file)
            self._shown = line
            if (memory := limits.memory()) != self._memory:  # A clone may have a new limit.
                limits.show_memory(memory)
                self._memory = memory
