import asyncio

import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from tests.ax_api.team.sandbox import AX, Sandbox, pending


async def test_the_official_client_uses_the_tools(cluster, rig):
    lead = Sandbox.start(rig, "lead", children={"max": 1})
    headers = {"ate-target-actor": f"{rig.atespace}/lead", "ate-token": rig.endpoint.token}
    url = f"http://{cluster.addresses['router']}{AX}/mcp"
    async with (
        httpx2.AsyncClient(headers=headers, trust_env=False, timeout=120) as http,
        Client(streamable_http_client(url, http_client=http)) as client,
    ):

        async def call(tool, **arguments):
            result = await client.call_tool(tool, arguments)
            assert not result.is_error, result
            return result.structured_content or result.content[0].text

        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert tools["create_child"].input_schema["required"] == ["name", "command"]
        assert all(tool.description for tool in tools.values())

        assert (await call("request_approval", action="deploy", wait_seconds=0))["pending"]
        asking = asyncio.create_task(call("request_approval", action="deploy"))
        assert (await asyncio.to_thread(pending, rig, "lead")).action == "deploy"
        await asyncio.to_thread(rig.decide, "Approve", *rig.approvals(), reason="go")
        assert await asking == {"approved": True, "reason": "go"}

        await call("create_child", name="kid", command=["sh", "-c", "echo é | tee out"], outputs=["out"])
        assert (await call("wait_for_child", name="kid"))["phase"] == "Completed"
        assert await call("read_child_logs", name="kid") == "é\n"
        assert await call("read_child_output", name="kid", path="out") == "é\n"
        assert (await call("get_child", name="kid"))["status"]["parent"] == "lead"
        assert [each["name"] for each in (await call("list_children"))["children"]] == ["kid"]
        for arguments, cause in (
            ({"name": "other", "command": ["true"]}, "children.max"),
            ({"name": "other", "command": ["true"], "spec": {"priority": 1}}, "spec.priority"),
            ({"name": "other", "command": "true"}, "command"),
        ):
            refused = await client.call_tool("create_child", arguments)
            assert refused.is_error and cause in refused.content[0].text
        assert (await call("delete_child", name="kid"))["phase"] == "Terminating"
    assert lead.actor.request("POST", f"{AX}/mcp", content=b"{").json()["error"]["code"] == -32700
    assert lead.get("mcp").status_code == 405
