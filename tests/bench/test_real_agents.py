"""The example manifests of real agents. `python -m bench real_agents` runs the agents themselves."""

import json
import tomllib
from pathlib import Path

import pytest

from ax_api.controller.dependencies import Dependencies
from ax_api.controller.translation import access, actor_spec
from ax_api.resources.validation import binding_path
from bench.real_agents import MANIFESTS, SHELLS, resources

GUIDE = Path(__file__).parents[2] / "docs/guides/agents.md"
MCP_URL = "http://127.0.0.1/metadata/v1alpha1/ax/mcp"


def parts(agent):
    model, gateway, tools, project, task = resources(agent)
    found = Dependencies({each.metadata.name: each for each in (tools, project)}, gateway, [model])
    assert {binding.name for binding in task.spec.workspaces} == found.workspaces.keys()
    assert [task.spec.gateway.name, *task.spec.models] == [gateway.metadata.name, model.metadata.name]
    files = {file.path: file.content for file in tools.spec.files}
    return task, actor_spec(task.spec, "", access(task, found, "")), files


@pytest.mark.parametrize("agent", SHELLS)
def test_it_needs_only_a_key_and_pins_the_version_that_the_guide_names(agent):
    assert {file.stem for file in MANIFESTS.iterdir()} == SHELLS.keys()
    _, actor, files = parts(agent)
    (route,) = actor.access.models
    assert f"ax create secret {route.secret.name} " in (MANIFESTS / f"{agent}.yaml").read_text()
    assert not actor.secret_env and MCP_URL in "".join(files.values())
    ((package, version),) = json.loads(files["package.json"])["dependencies"].items()
    assert f"`{package}` {version} " in GUIDE.read_text()


def test_claude_code_may_run_as_root():
    env = parts("claude-code")[1].env
    assert env["IS_SANDBOX"] == env["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"] == "1"


def test_codex_is_given_our_address_and_trusts_its_project():
    task, actor, files = parts("codex")
    config = tomllib.loads(files["home/config.toml"])
    assert actor.env["CODEX_HOME"] == f"{binding_path(task.spec.workspaces[1])}/home"
    assert 'openai_base_url="$OPENAI_BASE_URL"' in actor.command[2]
    assert config["projects"][actor.cwd]["trust_level"] == "trusted" and config["web_search"] == "disabled"
    assert not config["check_for_update_on_startup"] and not config["analytics"]["enabled"]


def test_gemini_cli_uses_a_key_and_trusts_its_project():
    task, actor, files = parts("gemini-cli")
    settings = json.loads(files[".gemini/settings.json"])
    assert actor.env["GEMINI_CLI_HOME"] == binding_path(task.spec.workspaces[1])
    assert actor.env["GEMINI_CLI_TRUST_WORKSPACE"] == "true"
    assert settings["security"]["auth"]["selectedType"] == "gemini-api-key"
    assert not settings["privacy"]["usageStatisticsEnabled"] and not settings["general"]["enableAutoUpdate"]
