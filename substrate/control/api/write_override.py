"""Changes how a call's messages are written, and nothing else of its gRPC context."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from substrate.control.auth.guard import Context


class WriteOverride:
    def __init__(self, context: Context, write: Callable[[object], Awaitable[None]]) -> None:
        self._context, self.write = context, write

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)
