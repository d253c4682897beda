import json
import tomllib

import pytest

from ax_api.workspaces.sandbox import mcp_config, skills
from ax_api.workspaces.sandbox.processes import Deadline
from ax_api.workspaces.sandbox.repositories import Clone
from bench.git_server import git_server

SKILL = (
    "---\nname: lint\ndescription: Go to the linter\nmetadata:\n  tags:\n    - nodejs\n    - ci\n---\npython"
)
SERVERS = {
    "remote": {"type": "http", "url": "https://m.test/mcp"},
    'odd "name"': {"type": "stdio", "command": "run", "args": ["é\n😀"], "env": {"A B": "1"}},
}


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("", True),
        ("skills.tags:nodejs", True),
        ("skills.tags:go", False),
        ("skills.tags:go OR tags:ci", True),
        ("linter AND nodejs", True),
        ("linter python", False),
        ("node", False),
    ],
)
def test_a_skill_query_looks_in_the_front_matter(query, expected):
    assert skills.matches(query, "lint", SKILL) is expected


def test_each_harness_gets_the_servers_beside_what_its_file_had(tmp_path):
    (tmp_path / ".mcp.json").write_text('\ufeff{"mcpServers": {"own": {"command": "x"}}, "other": 1}')
    assert mcp_config.write(tmp_path, SERVERS) == []
    claude = json.loads((tmp_path / ".mcp.json").read_text())
    assert claude == {"mcpServers": {"own": {"command": "x"}} | SERVERS, "other": 1}
    gemini = json.loads((tmp_path / ".gemini/settings.json").read_text())
    assert gemini["mcpServers"]["remote"] == {"httpUrl": "https://m.test/mcp"}
    codex = tomllib.loads((tmp_path / ".codex/config.toml").read_text())
    assert codex["mcp_servers"]['odd "name"'] == {"command": "run", "args": ["é\n😀"], "env": {"A B": "1"}}


def test_a_config_that_cannot_be_read_is_kept_and_reported(tmp_path):
    (tmp_path / ".mcp.json").write_text("[1]")
    [note] = mcp_config.write(tmp_path, SERVERS)
    assert ".mcp.json" in note
    assert (tmp_path / ".mcp.json").read_text() == "[1]"


def test_a_branch_that_moved_after_it_was_resolved_gives_the_resolved_commit(tmp_path):
    with git_server(tmp_path) as server:
        resolved = server.commit("r", {"f": "old"})
        server.commit("r", {"f": "new"})
        revision = {"commit": resolved, "ref": "refs/heads/trunk"}
        checkout = {"remote": {"url": server.url("r", "127.0.0.1")}, "revision": revision, "depth": 1}
        Clone("git", checkout, str(tmp_path / "clone"), Deadline(60)).make()
        assert (tmp_path / "clone/f").read_text() == "old"
        assert server.git("clone", "branch", "--show-current") == "trunk"
