"""Turns a Jupyter kernel's messages into the events that E2B's SDKs read. No I/O."""

from __future__ import annotations

import re
import time
from typing import Any

Event = dict[str, Any]

_FORMATS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    "e2b/data": "data",
    "e2b/chart": "chart",
}
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


def of_message(kind: str, content: dict[str, Any]) -> Event | None:
    match kind:
        case "stream":
            return {"type": content["name"], "text": content["text"], "timestamp": time.time_ns()}
        case "execute_input":
            return {"type": "number_of_executions", "execution_count": content["execution_count"]}
        case "execute_result" | "display_data" | "update_display_data":
            return _result(content["data"]) | {"is_main_result": kind == "execute_result"}
        case "error":
            traceback = _COLOURS.sub("", "\n".join(content["traceback"]))
            return error(content["ename"], content["evalue"], traceback)
    return None


def error(name: str, value: str, traceback: str = "") -> Event:
    return {"type": "error", "name": name, "value": value, "traceback": traceback}


def _result(data: dict[str, Any]) -> Event:
    result = {_FORMATS[kind]: value for kind, value in data.items() if kind in _FORMATS}
    text = result.get("text", "")
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":  # E2B shows a string without its quotes.
        result["text"] = text[1:-1]
    extra = {kind: value for kind, value in data.items() if kind not in _FORMATS}
    return {"type": "result", **result, "extra": extra}
