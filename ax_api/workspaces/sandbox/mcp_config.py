"""Writes MCP servers where harnesses look for a project's, keeping what those files already say."""

from __future__ import annotations

import json
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

Servers = dict[str, dict[str, Any]]


def _merge_json(text: str, servers: Servers) -> str:
    config = json.loads(text.strip() or "{}")
    config["mcpServers"] = config.get("mcpServers", {}) | servers
    return json.dumps(config, indent=2, ensure_ascii=False) + "\n"


def _for_gemini(text: str, servers: Servers) -> str:
    def convert(entry: dict[str, Any]) -> dict[str, Any]:
        names = {"url": "httpUrl"} if entry["type"] == "http" else {}
        return {names.get(key, key): value for key, value in entry.items() if key != "type"}

    return _merge_json(text, {name: convert(entry) for name, entry in servers.items()})


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_toml(key)} = {_toml(item)}" for key, item in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False)


def _codex_table(entry: dict[str, Any]) -> dict[str, Any]:
    table = {key: value for key, value in entry.items() if key not in ("type", "headers")}
    for name, value in entry.get("headers", {}).items():
        variable = re.fullmatch(r"\$\{(\w+)(:-)?\}", value)
        kind, value = ("env_http_headers", variable[1]) if variable else ("http_headers", value)
        table.setdefault(kind, {})[name] = value
    return table


def _for_codex(text: str, servers: Servers) -> str:
    present = tomllib.loads(text).get("mcp_servers", {})
    for name, entry in servers.items():
        if name not in present and entry["type"] != "sse":  # Codex cannot speak that.
            text += f"\n[mcp_servers.{_toml(name)}]\n"
            text += "".join(f"{key} = {_toml(value)}\n" for key, value in _codex_table(entry).items())
    tomllib.loads(text)  # Some ways to write the table cannot be added to.
    return text


FILES: dict[str, Callable[[str, Servers], str]] = {
    ".mcp.json": _merge_json,
    ".gemini/settings.json": _for_gemini,
    ".codex/config.toml": _for_codex,
}


def write(folder: Path, servers: Servers) -> list[str]:
    """Add the servers to each config file, and return what had to be left out."""
    left_out = []
    for name, merge in FILES.items():
        file = folder / name
        try:
            text = merge(file.read_text("utf-8-sig") if file.exists() else "", servers)
            file.parent.mkdir(exist_ok=True)
            file.write_text(text, "utf-8")
        except (OSError, ValueError, TypeError, AttributeError) as error:
            left_out.append(f"MCP servers in {file}: cannot add to that file: {error}")
    if (folder / ".git").is_dir():  # So that an agent's `git add -A` does not commit them.
        (folder / ".git/info").mkdir(exist_ok=True)
        with (folder / ".git/info/exclude").open("a") as exclude:
            exclude.writelines(f"/{name}\n" for name in FILES)
    return left_out
