import pytest

from ax_api.proto import ax_pb2 as ax
from ax_api.resources.validation import problems, repository_dir, repository_url

URL = "https://example.com/a.git"


def found(kind, **spec):
    return [str(problem) for problem in problems(kind(metadata={"name": "a"}, spec=spec))]


def hosts(*names):
    return {"egress": {"allowlist": {"hosts": [{"host": name} for name in names]}}}


@pytest.mark.parametrize(
    ("kind", "spec", "start"),
    [
        (ax.Task, {"workspaces": [{"path": "/a"}]}, "spec.workspaces[0]: name is required"),
        (
            ax.Task,
            {"workspaces": [{"name": "a"}, {"name": "a", "path": "/b"}]},
            "spec.workspaces[1]: workspace",
        ),
        (ax.Task, {"workspaces": [{"name": "a", "path": "a"}]}, "spec.workspaces[0]: path"),
        (
            ax.Task,
            {"workspaces": [{"name": "a"}, {"name": "b", "path": "/workspace/a/"}]},
            "spec.workspaces[1]:",
        ),
        (ax.Task, {"workspaces": [{"name": "a", "path": "//x/../proc/1"}]}, "spec.workspaces[0].path"),
        (ax.Task, {"resources": {"limits": {"memory": "lots"}}}, "spec.resources.limits.memory"),
        (
            ax.Task,
            {"resources": {"limits": {"cpu": "1"}, "requests": {"cpu": "2"}}},
            "spec.resources.requests.cpu",
        ),
        (ax.Task, {"deadline": "soon"}, "spec.deadline: 'soon' is not a duration"),
        (ax.Task, {"deadline": "0s"}, "spec.deadline: must be from 1s"),
        (ax.Task, {"ttl_after_finished": "9" * 400}, "spec.ttlAfterFinished: must be from 1s"),
        (ax.Task, {"retries": -1}, "spec.retries"),
        (ax.Task, {"outputs": ["a", "*.txt"]}, "spec.outputs[1]: '*.txt' is not expanded"),
        (ax.Task, {"outputs": ["../proc/1"]}, "spec.outputs[0]: '/proc/1' belongs to the sandbox"),
        (ax.Task, {"outputs": ["tmp", "/tmp/a"]}, "spec.outputs[1]: '/tmp/a' would be fetched"),
        (ax.Task, {"env": [{"name": "A=B"}]}, "spec.env[0].name"),
        (ax.Task, {"env": [{"name": "AX_BOOTSTRAP_TIMEOUT", "value": "soon"}]}, "spec.env[0].value"),
        (
            ax.Task,
            {"env": [{"name": "A", "value_from": {"secret_key_ref": {"name": "s"}}}]},
            "spec.env[0].valueF",
        ),
        (ax.Task, {"command": ["a", "b\0"]}, "spec.command[1]"),
        (ax.Task, {"on_state_loss": "Retry"}, "spec.onStateLoss"),
        (ax.Task, {"command": ["x" * 2**20]}, "1048"),
        (ax.Workspace, {"git": [{"repo": "--upload-pack=x"}]}, "spec.git[0].repo"),
        (ax.Workspace, {"git": [{"repo": "ext::sh -c x"}]}, "spec.git[0].repo"),
        (ax.Workspace, {"git": [{"repo": "https://me:pw@example.com/a"}]}, "spec.git[0].repo: must not hold"),
        (ax.Workspace, {"git": [{"repo": URL, "branch": "--force"}]}, "spec.git[0].branch"),
        (ax.Workspace, {"git": [{"repo": URL, "branch": "x" * 1001}]}, "spec.git[0].branch"),
        (ax.Workspace, {"git": [{"repo": URL, "dir": "a/../../b"}]}, "spec.git[0].dir"),
        (ax.Workspace, {"git": [{"repo": URL}, {"repo": URL}]}, "spec.git[1]: another"),
        (ax.Workspace, {"files": [{"path": "../a"}]}, "spec.files[0].path"),
        (ax.Workspace, {"files": [{"path": "/a"}]}, "spec.files[0].path"),
        (ax.Workspace, {"mcp": {"servers": [{"name": "a"}]}}, "spec.mcp.servers[0]"),
        (
            ax.Workspace,
            {"mcp": {"servers": [{"name": "a", "endpoint": "http://*"}]}},
            "spec.mcp.servers[0].end",
        ),
        (ax.Gateway, hosts("https://example.com"), "spec.egress.allowlist.hosts[0].host"),
        (ax.Gateway, hosts("a.*.com"), "spec.egress.allowlist.hosts[0].host"),
        (ax.Gateway, hosts("1.2.3"), "spec.egress.allowlist.hosts[0].host"),
        (ax.Model, {"provider": "acme"}, "spec.provider"),
        (ax.Model, {"base_url": "localhost:8000"}, "spec.baseURL"),
    ],
)
def test_a_fault_is_reported_once_with_its_place(kind, spec, start):
    [message] = found(kind, **spec)
    assert message.startswith(start)


def test_what_upstream_accepts_is_valid():
    assert not found(ax.Task, workspaces=[{"name": "a", "path": "/workspace"}, {"name": "b"}])
    assert not found(ax.Gateway, **hosts("*", "", "*.example.com", "10.0.0.0/8", "::1", "Example.COM"))
    assert not found(
        ax.Workspace, git=[{"name": "skipped"}, {"repo": "git@example.com:a/b.git", "dir": "/src"}]
    )
    assert not found(ax.Model)


@pytest.mark.parametrize(
    ("repo", "folder"),
    [
        ({"repo": URL, "dir": ".", "name": "x"}, "."),
        ({"repo": URL, "name": "x"}, "x"),
        ({"repo": URL + "/", "name": "origin"}, "a"),
        ({"repo": "git@example.com:b.git", "name": "repo"}, "b"),
    ],
)
def test_a_repository_goes_where_upstream_puts_it(repo, folder):
    assert repository_dir(ax.GitRepo(**repo)) == folder


@pytest.mark.parametrize("address", ["git@example.com:a.git", "ssh://git@example.com:22/a.git", URL])
def test_an_ssh_address_means_https(address):
    assert repository_url(address) == URL
