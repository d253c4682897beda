"""The workload of `ax demo --agents`: agents that give up their slots while they wait for their model."""

from __future__ import annotations

import functools
import json
import secrets
import subprocess
import tarfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import cast

import grpc

from ax_api.demo.fake_provider import Answer, Call, FakeProvider
from ax_api.proto import ax_pb2 as ax
from ax_api.proto.ax_pb2_grpc import AXStub
from substrate.client.blocking import Client
from substrate.client.endpoint import Endpoint, WithMetadata
from substrate.errors import SetupError, Timeout
from substrate.images import ImageCache, runtime_command
from substrate.images.default import PYTHON
from substrate.model.egress_rules import HOST_LOOPBACK
from substrate.provision.cache import Report, announce, build_once, cache_dir, remove_tree

PATIENCE_SECONDS = 1800  # With no Task changing its phase.
PACKAGES = "/workspace/packages"

# An ordinary agent, with nothing in it for this platform.
AGENT = """
import json, os, sys
import anthropic

client, name, messages = anthropic.Anthropic(), sys.argv[1], []
for turn in range(int(sys.argv[2])):
    messages.append({"role": "user", "content": f"{name} asks question {turn}"})
    reply = client.messages.create(model=os.environ["ANTHROPIC_MODEL"], max_tokens=256, messages=messages)
    messages.append({"role": "assistant", "content": reply.content[0].text})
print(json.dumps([message["content"] for message in messages]))
"""


@dataclass(frozen=True)
class Outcome:
    seconds: float  # From applying the first Task to the last one's end.
    unparked_seconds: float  # The least that it takes if a waiting agent keeps its slot.
    calls: int
    tokens: int
    suspends: int
    wrong: list[str]


def python_packages(*requirements: str, report: Report | None = None) -> Path:
    """A tar of these packages for the default image's Python. That Python's pip fetches them, once."""

    def install(draft: Path) -> None:
        python = [*runtime_command(str(ImageCache().default(report).rootfs)), "-I", "-B", "-m"]
        announce(report, f"Fetching {', '.join(requirements)} with pip")
        folder = draft / "packages"
        options = ["--quiet", "--disable-pip-version-check", "--only-binary=:all:", "--no-compile"]
        done = subprocess.run(
            [*python, "pip", "install", *options, "--target", folder, *requirements],
            capture_output=True,
            text=True,
            errors="replace",
        )
        if done.returncode:
            raise SetupError(f"pip cannot install {', '.join(requirements)}: {done.stderr.strip()[-1000:]}")
        subprocess.run(
            [*python, "compileall", "-qq", "--invalidation-mode=unchecked-hash", folder], check=False
        )
        with tarfile.open(draft / "packages.tar", "w") as tar:
            tar.add(folder, folder.name)
        remove_tree(folder)

    return build_once(cache_dir() / PYTHON / "+".join(requirements), install) / "packages.tar"


def run_agents(
    endpoint: Endpoint,
    packages: Path,
    agents: int,
    calls: int,
    thinking: float,
    *,
    atespace: str = "default",
    report: Report | None = None,
) -> Outcome:
    def think(call: Call) -> Answer:
        return Answer(_answer_to(call.body["messages"][-1]["content"]), delay=thinking)

    names = [f"agent-{number}" for number in range(agents)]
    with (
        FakeProvider(think, key=f"sk-{secrets.token_hex(16)}") as model,
        _serving(packages.parent) as files,
        Client(endpoint, atespace) as client,
        endpoint.channel() as channel,
    ):
        stub = AXStub(cast("grpc.Channel", WithMetadata(channel, endpoint.metadata)))
        client.put_secret("model", {"key": model.key})
        _apply_resources(stub, atespace, model.url, files, packages.name)
        began = time.monotonic()
        for name in names:
            stub.UpdateTask(ax.UpdateTaskRequest(task=_task(atespace, name, calls)))
        tasks = _wait(stub, atespace, agents, report)
        seconds = time.monotonic() - began
        wrong = [
            f"{task.metadata.name} is {task.status.phase}: {log[-500:]!r} {task.status.conditions}"
            for task in tasks
            for log in [client.get(task.metadata.name).logs().decode(errors="replace")]
            if task.status.phase != "Completed" or _transcript(task.metadata.name, calls) not in log
        ]
        suspends = sum(client.get(name).info().generation for name in names)
        slots = sum(worker.slots for worker in client.workers())
    seen = Counter(call.body["messages"][-1]["content"] for call in model.calls)
    wrong += [f"the model saw {question!r} {count} times" for question, count in seen.items() if count > 1]
    tokens = sum(task.status.usage.prompt_tokens + task.status.usage.completion_tokens for task in tasks)
    return Outcome(seconds, agents * calls * thinking / slots, len(model.calls), tokens, suspends, wrong)


def _apply_resources(stub: AXStub, atespace: str, model_url: str, files_port: int, archive: str) -> None:
    metadata, key = ax.ObjectMeta(name="agents", atespace=atespace), ax.SecretKeyRef(name="model", key="key")
    spec = ax.ModelSpec(provider="anthropic", model="fake", base_url=model_url, secret_key=key)
    stub.UpdateModel(ax.UpdateModelRequest(model=ax.Model(metadata=metadata, spec=spec)))
    gateway = ax.Gateway(metadata=metadata)
    gateway.spec.egress.allowlist.hosts.add(host=HOST_LOOPBACK, port=files_port)
    stub.UpdateGateway(ax.UpdateGatewayRequest(gateway=gateway))
    workspace, url = ax.Workspace(metadata=metadata), f"http://{HOST_LOOPBACK}:{files_port}/{archive}"
    workspace.spec.setup.commands.append(f"curl -fsS {url} | tar -x --no-same-owner")
    stub.UpdateWorkspace(ax.UpdateWorkspaceRequest(workspace=workspace))


def _task(atespace: str, name: str, calls: int) -> ax.Task:
    spec = ax.TaskSpec(command=["python3", "-c", AGENT, name, str(calls)])
    spec.gateway.name = "agents"
    spec.workspaces.add(name="agents", path="/workspace")
    spec.env.add(name="PYTHONPATH", value=PACKAGES)
    return ax.Task(metadata=ax.ObjectMeta(name=name, atespace=atespace), spec=spec)


def _wait(stub: AXStub, atespace: str, count: int, report: Report | None) -> list[ax.Task]:
    deadline, shown = time.monotonic() + PATIENCE_SECONDS, ""
    while time.monotonic() < deadline:
        tasks = list(stub.ListTasks(ax.ListTasksRequest(atespace=atespace, limit=count)).tasks)
        phases = Counter(task.status.phase for task in tasks)
        if phases["Completed"] + phases["Failed"] == count:
            return tasks
        if shown != (line := ", ".join(f"{n} {phase}" for phase, n in sorted(phases.items()))):
            announce(report, shown := line)
            deadline = time.monotonic() + PATIENCE_SECONDS
        time.sleep(0.5)
    raise Timeout(f"the agents made no progress for {PATIENCE_SECONDS} s: {shown}")


def _answer_to(question: str) -> str:
    return f"an answer to '{question}'"


def _transcript(name: str, calls: int) -> str:
    questions = [f"{name} asks question {turn}" for turn in range(calls)]
    return json.dumps([line for question in questions for line in (question, _answer_to(question))])


class _Files(SimpleHTTPRequestHandler):
    def log_message(self, format: str, *args: object) -> None:
        pass


@contextmanager
def _serving(folder: Path) -> Iterator[int]:
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(_Files, directory=str(folder))) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
