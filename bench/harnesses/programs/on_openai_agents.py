"""A SandboxAgent fixes the bug. Its session is closed and resumed, in each way that the SDK has."""

import asyncio
import re
import sys
from pathlib import Path

from agents import RunConfig, Runner
from agents.extensions.sandbox.e2b import E2BSandboxClient, E2BSandboxClientOptions
from agents.sandbox import LocalSnapshotSpec, Manifest, SandboxAgent, SandboxRunConfig
from agents.sandbox.entries import File
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from e2b import AsyncSandbox
from openai.types.responses import ResponseCustomToolCall

TASK = Path(sys.argv[1])
PATCH = """\
*** Begin Patch
*** Update File: leap.py
@@
-    return year % 4 == 0
+    return year % 4 == 0 and year % 100 != 0 or year % 400 == 0
*** End Patch
"""


def type_into_terminal(call):
    session = int(re.search(r"session ID (\d+)", call.input[-1]["output"])[1])
    keys = {"session_id": session, "chars": "6 * 7\n", "yield_time_ms": 10_000}
    return [function_call("write_stdin", keys, call_id="type")]


def script():
    calculator = {"cmd": "python3 -c 'print(eval(input()))'", "tty": True, "yield_time_ms": 500}
    return [
        [function_call("exec_command", {"cmd": "cat leap.py", "yield_time_ms": 10_000}, call_id="look")],
        [ResponseCustomToolCall(type="custom_tool_call", name="apply_patch", input=PATCH, call_id="edit")],
        [function_call("exec_command", calculator, call_id="start")],
        ModelStep(responder=type_into_terminal),
        [assistant_message("Done.")],
    ]


async def passes(session):
    return (await session.exec("python3 -B check.py")).ok()


async def attempt(**options):
    files = {"leap.py": "environment/leap.py", "check.py": "tests/check.py"}
    client = E2BSandboxClient()
    session = await client.create(
        manifest=Manifest(
            entries={name: File(content=(TASK / at).read_bytes()) for name, at in files.items()}
        ),
        snapshot=LocalSnapshotSpec(base_path=Path("snapshots").absolute()),
        options=E2BSandboxClientOptions(sandbox_type="e2b", **options),
    )
    async with session:
        assert not await passes(session)
        agent = SandboxAgent(name="fixer", model=ScriptedModel(script()))
        config = RunConfig(sandbox=SandboxRunConfig(session=session), tracing_disabled=True)
        result = await Runner.run(agent, (TASK / "instruction.md").read_text(), run_config=config)
        outputs = [str(item.output) for item in result.new_items if item.type == "tool_call_output_item"]
        assert "year % 4" in outputs[0] and re.search(r"\b42\r?\n", outputs[-1]), outputs
        assert await passes(session), outputs
    async with await client.resume(session.state) as resumed:
        assert await passes(resumed)
    await AsyncSandbox.kill(resumed.state.sandbox_id)


async def main():
    await attempt()
    await attempt(pause_on_exit=True)
    await attempt(workspace_persistence="snapshot")


asyncio.run(main())
