"""What a registry lists, as each agent's config file needs it."""

import json
import tomllib

import msgspec

from ax_api.workspaces.mcp_registry import Server
from ax_api.workspaces.sandbox import mcp_config


def entry(**listing):
    return msgspec.convert({"name": "a.b/c"} | listing, Server).entry()


def test_headers_reach_each_agent_and_secret_ones_come_from_variables_that_we_name(tmp_path):
    headers = [
        {"name": "X-Region", "default": "eu"},
        {"name": "Authorization", "value": "Bearer {key}", "isRequired": True, "isSecret": True},
        {"name": "X-Key", "value": "$OTHER_SECRET", "isSecret": True},
        {"name": "X-Optional"},
    ]
    web = entry(remotes=[{"type": "streamable-http", "url": "https://m.test", "headers": headers}])
    old = entry(remotes=[{"type": "sse", "url": "https://m.test/sse"}])
    assert mcp_config.write(tmp_path, {"web": web, "old": old}) == []
    expected = {
        "X-Region": "eu",
        "Authorization": "${MCP_A_B_C_AUTHORIZATION}",
        "X-Key": "${MCP_A_B_C_X_KEY:-}",
    }
    for file in (".mcp.json", ".gemini/settings.json"):
        servers = json.loads((tmp_path / file).read_text())["mcpServers"]
        assert servers["web"]["headers"] == expected and servers["old"]["url"] == old["url"]
    assert tomllib.loads((tmp_path / ".codex/config.toml").read_text())["mcp_servers"] == {
        "web": {
            "url": "https://m.test",
            "http_headers": {"X-Region": "eu"},
            "env_http_headers": {"Authorization": "MCP_A_B_C_AUTHORIZATION", "X-Key": "MCP_A_B_C_X_KEY"},
        }
    }


def test_runtime_arguments_go_before_the_package_if_they_are_for_its_launcher():
    package = {
        "registryType": "pypi",
        "identifier": "p",
        "runtimeArguments": [{"type": "named", "name": "--python", "value": "3.12"}],
        "packageArguments": [{"type": "positional", "value": "serve"}],
    }
    assert entry(packages=[package | {"runtimeHint": "uvx"}])["args"] == ["--python", "3.12", "p", "serve"]
    assert entry(packages=[package | {"runtimeHint": "docker"}])["args"] == ["p", "serve"]
