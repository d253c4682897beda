"""Claude Code, Codex and Gemini CLI, each from its example manifest, against a stand-in for its model.

Each asks for approval through the MCP server and then writes a file. It is parked at every wait. The host's
npm fetches the packages beforehand, and the sandboxes reach only this program's servers.
"""

from __future__ import annotations

import json
import secrets
import subprocess
import tarfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ax_api.demo.fake_provider import Answer, Call, FakeProvider
from ax_api.proto import ax_pb2 as ax
from ax_api.proto.ax_pb2_grpc import AXExtensionsStub, AXStub, AXTeamStub
from ax_api.resources.manifests import load
from bench.file_server import file_server
from bench.harness import Bench
from substrate.client.blocking import Client
from substrate.client.endpoint import Endpoint, WithMetadata
from substrate.model.providers import Json
from substrate.proto import control_pb2 as pb
from substrate.proto.control_pb2_grpc import ControlStub
from substrate.provision.cache import build_once, cache_dir, remove_tree

MANIFESTS = Path(__file__).parents[1] / "examples/manifests/agents"
# Each agent's tool for commands, and its argument.
SHELLS = {
    "claude-code": ("Bash", "command"),
    "codex": ("exec_command", "cmd"),
    "gemini-cli": ("run_shell_command", "command"),
}
HAIKU, REASON, LAST_WORDS = "the sandbox sleeps on", "a-haiku-is-harmless", "The haiku is written."
ACTION = "add a poem to the project"
PATIENCE_SECONDS = 600


class Script:
    """The stand-in's side of the conversation: ask for approval, write the file, and finish."""

    def __init__(self, agent: str) -> None:
        self._shell, self._argument = SHELLS[agent]

    def answer(self, call: Call) -> Answer:
        history = json.dumps([call.body.get(name) for name in ("messages", "input", "contents")])
        if HAIKU in history:
            return Answer(LAST_WORDS)
        if REASON in history:
            return Answer("Writing.", (self._shell, {self._argument: f"echo {HAIKU} > haiku.txt"}))
        # Codex and Claude Code offer an MCP server's tools only after a search.
        offered = [
            tool for each in (call.body, *call.body.get("input", ())) for tool in each.get("tools", ())
        ]
        for namespace, name in _tools(offered):
            if name.endswith("request_approval") and ACTION not in history:
                return Answer("Asking.", (name, {"action": ACTION}), namespace)
        if not call.turn and any(tool.get("type") == "tool_search" for tool in offered):
            return Answer("Searching.", ("tool_search", {"query": "request_approval"}))
        if not call.turn and any(tool.get("name") == "ToolSearch" for tool in offered):
            return Answer("Searching.", ("ToolSearch", {"query": "request_approval"}))
        return Answer("I have no approval.")


def _tools(tools: list[Json], namespace: str = "") -> Iterator[tuple[str, str]]:
    for tool in tools:
        yield namespace, tool.get("name", "")
        yield from _tools(tool.get("tools") or tool.get("functionDeclarations") or [], tool.get("name", ""))


def fetch(package_json: str) -> Path:
    """An archive of the unpacked packages, so that `npm install` needs no network. None of them is run."""

    def build(draft: Path) -> None:
        folder = draft / "files"
        folder.mkdir()
        (folder / "package.json").write_text(package_json)
        quiet = ["--no-audit", "--no-fund", "--no-update-notifier", "--ignore-scripts"]
        subprocess.run(
            ["npm", "install", *quiet, "--package-lock", "--prefer-offline"], cwd=folder, check=True
        )
        with tarfile.open(draft / "npm.tar", "w") as tar:
            for name in ("node_modules", "package-lock.json"):
                tar.add(folder / name, name)
        remove_tree(folder)

    ((package, version),) = json.loads(package_json)["dependencies"].items()
    return build_once(cache_dir() / "npm" / f"{package.rpartition('/')[2]}-{version}", build) / "npm.tar"


def run_agent(endpoint: Endpoint, agent: str) -> tuple[int, int]:
    """Raises unless it did its task. Returns its model calls, and how often it was parked."""
    model, gateway, tools, project, task = resources(agent)
    archive, script, parks = fetch(tools.spec.files[0].content), Script(agent), []
    with endpoint.channel() as plain, Client(endpoint) as client, file_server(archive.parent) as files:
        channel: Any = WithMetadata(plain, endpoint.metadata)
        stub, team = AXStub(channel), AXTeamStub(channel)

        def park() -> None:
            parks.append(
                ControlStub(channel).SuspendActor(pb.SuspendRequest(actor=pb.Ref(name=agent), park=True))
            )

        def think(call: Call) -> Answer:
            park()
            return script.answer(call)

        with FakeProvider(think, key=f"sk-{secrets.token_hex(16)}") as provider:
            client.put_secret(model.spec.secret_key.name, {"key": provider.key})
            model.spec.base_url = provider.url
            (rule,), (install,) = gateway.spec.egress.allowlist.hosts, tools.spec.setup.commands
            rule.host, rule.port = files.partition(":")[0], int(files.partition(":")[2])
            tools.spec.setup.commands[:] = [
                f"curl -fsS http://{files}/{archive.name} | tar -x --no-same-owner",
                f"{install} --offline",
                install.replace("npm install", "npm rebuild"),  # The scripts that an install would have run.
            ]
            for resource in (model, gateway, tools, project, task):
                kind = type(resource).__name__
                request = getattr(ax, f"Update{kind}Request")(**{kind.lower(): resource})
                getattr(stub, f"Update{kind}")(request)
            watch = ax.WatchTaskRequest(name=agent, follow=True)
            for change in stub.WatchTask(watch, timeout=PATIENCE_SECONDS):
                if (status := change.task.status).phase in ("Completed", "Failed"):
                    break
                for approval in team.ListApprovals(
                    ax.ListApprovalsRequest(atespace="default", name=agent)
                ).approvals:
                    park()
                    team.Approve(ax.DecisionRequest(name=agent, id=approval.id, reason=REASON))
        log = client.get(agent).logs().decode(errors="replace") if status.actor else ""
        if status.phase != "Completed" or LAST_WORDS not in log or status.refusals:
            raise RuntimeError(f"{agent} did not do its task cleanly:\n{status}\n{log[-4000:]}")
        pieces = AXExtensionsStub(channel).ReadOutputs(ax.ReadOutputsRequest(name=agent, path="haiku.txt"))
        written, calls = b"".join(piece.data for piece in pieces).decode(), len(provider.calls)
        used = status.usage.prompt_tokens + status.usage.completion_tokens
        if (written, used) != (f"{HAIKU}\n", calls * (Answer.prompt_tokens + Answer.completion_tokens)):
            raise RuntimeError(f"{agent} wrote {written!r}, and its {calls} calls were charged {used} tokens")
        if any(each.state != "Suspended" for each in parks):
            raise RuntimeError(f"{agent} was not parked at every wait")
    return calls, len(parks)


def resources(agent: str) -> list[Any]:
    """The manifest's Model, Gateway, two Workspaces and Task."""
    return [document.resource for document in load([str(MANIFESTS / f"{agent}.yaml")])]


def run(bench: Bench) -> None:
    with bench.cluster(workers=1, allow_loopback=True) as (cluster, _):
        for agent in ["codex"] if bench.quick else SHELLS:
            began = time.monotonic()
            calls, parks = run_agent(Endpoint.of_home(cluster.home), agent)
            what = f"{agent}, installed and run: {calls} model calls, parked {parks} times (gvisor)"
            bench.compare(what, "s", time.monotonic() - began)
