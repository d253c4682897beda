import pytest
import yaml

from ax_api.controller import translation
from ax_api.controller.dependencies import Dependencies, implicit_models
from ax_api.proto import ax_pb2 as ax
from substrate.proto import control_pb2 as pb


def model(name, provider):
    return ax.Model(metadata={"name": name}, spec={"provider": provider})


def test_each_provider_gets_its_only_model_or_the_default_one():
    models = [model("a", "anthropic"), model("g", "google"), model("default-model", ""), model("o", "openai")]
    chosen = implicit_models([*models, model("p", "openai")])
    assert [each.metadata.name for each in chosen] == ["default-model", "a"]


def test_access_has_the_gateway_the_declared_mcp_servers_and_the_budget():
    rules = [
        {"host": "*.Example.com", "port": 443},
        {"host": ""},
        {"host": "10.0.0.0/8"},
        {"host": "::2", "port": 1},
        {"host": "0.0.0.0/0", "port": 80},
    ]
    found = Dependencies(
        gateway=ax.Gateway(spec={"egress": {"allowlist": {"hosts": rules}}}),
        workspaces={
            "w": ax.Workspace(spec={"mcp": {"servers": [{"name": "m", "endpoint": "https://m.test/x"}]}})
        },
        models=[model("g", "")],
    )
    access = translation.access(ax.Task(spec={"budget": {"max_tokens": 9}}), found, "account")
    assert access.egress == ["*.example.com:443", "10.0.0.0/8", "[::2]:1", "*:80", "m.test:443"]
    assert (access.max_tokens, access.token_account) == (9, "account")
    assert (access.models[0].provider, access.models[0].secret.name) == ("google", "gemini-api-secret")


@pytest.mark.parametrize("suffix", ["", ":v0.3.0", "@sha256:abc"])
def test_upstreams_runner_image_means_the_default_one(suffix):
    spec = ax.TaskSpec(image=translation.UPSTREAM_IMAGE + suffix)
    assert translation.image_reference(spec) == ""
    assert translation.describe_image(spec, "0" * 64).startswith("the default image")


def test_requests_limits_and_the_last_of_a_repeated_variable_reach_the_actor():
    secret = {"secret_key_ref": {"name": "s", "key": "k"}}
    spec = ax.TaskSpec(
        resources={"requests": {"cpu": "250m", "memory": "64Mi"}, "limits": {"cpu": "2", "memory": "1Gi"}},
        env=[{"name": "A", "value_from": secret}, {"name": "A", "value": "plain"}],
    )
    actor = translation.actor_spec(spec, "", pb.Access())
    assert (actor.cpu_request, actor.memory_request, actor.cpu, actor.memory) == (0.25, 2**26, 2, 2**30)
    assert (dict(actor.env), dict(actor.secret_env)) == ({"A": "plain"}, {})


def test_a_document_too_long_for_a_variable_is_only_served():
    task = ax.Task(spec={"command": ["x" * 100_000] * 2})
    actor = translation.actor_spec(task.spec, "", translation.access(task, Dependencies(), ""))
    assert "AX_TASK_YAML" not in actor.env
    assert translation.TASK_DOCUMENT in actor.access.documents


@pytest.mark.parametrize(
    ("written", "policy"), [("", "stop-if-reached"), ("Resume", "resume"), ("Fail", "stop")]
)
def test_the_state_loss_policy_reaches_the_actor(written, policy):
    assert translation.actor_spec(ax.TaskSpec(on_state_loss=written), "", pb.Access()).on_state_loss == policy


def test_an_images_own_runner_is_shown_only_the_fields_of_ax():
    env = [{"name": "A", "value": "1"}, {"name": "S", "value_from": {"secret_key_ref": {"name": "s"}}}]
    task = ax.Task(metadata={"name": "t", "labels": {"a": "b"}}, spec={"runner": "image", "env": env})
    workspace = ax.Workspace(
        spec={"git": [{"repo": "r", "secret_key": {"name": "s"}}], "files": [{"path": "f"}]}
    )
    granted = translation.access(task, Dependencies(workspaces={"w": workspace}), "")
    actor = translation.actor_spec(task.spec, "", granted)
    assert yaml.safe_load(actor.env["AX_TASK_YAML"]) == {"metadata": {"name": "t"}, "spec": {"env": env[:1]}}
    assert yaml.safe_load(actor.env["AX_WORKSPACES_YAML"]) == {"spec": {"git": [{"repo": "r"}]}}
    assert "S" in actor.secret_env and workspace.spec.files


def test_the_priority_and_the_cpu_request_reach_the_actor():
    spec = ax.TaskSpec(priority=-3, resources={"requests": {"cpu": "500m"}})
    actor = translation.actor_spec(spec, "digest", pb.Access())
    assert (actor.priority, actor.cpu_request) == (-3, 0.5)
    assert translation.preparation_spec(actor, None).priority == -3
