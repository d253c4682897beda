"""mini-swe-agent's own agent, with a scripted model, in our environment."""

import gc

import pytest

import substrate
from tests.support.packages import installed


@pytest.fixture
def make(cluster, client, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(installed("mini-swe-agent==2.4.6"))
    monkeypatch.setenv("MSWEA_GLOBAL_CONFIG_DIR", str(tmp_path))
    monkeypatch.setenv("AX_SERVER", cluster.endpoint.server)
    monkeypatch.setenv("AX_TOKEN", cluster.endpoint.token)
    from minisweagent.environments import get_environment

    ours = {"environment_class": "substrate.adapters.mini_swe_agent.Environment", "atespace": client.atespace}
    return lambda **settings: get_environment(ours | settings)


def test_an_agent_fixes_a_file_and_submits(make, client, monkeypatch):
    monkeypatch.setenv("FORWARDED", "from here")
    environment = make(cwd="/testbed", env={"ANSWER": 42}, forward_env=["FORWARDED", "UNSET"], timeout=60)
    from minisweagent.agents.default import DefaultAgent
    from minisweagent.models.test_models import DeterministicModel, make_output

    submit = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
    commands = [
        "pwd; echo $FORWARDED >&2; echo last; exit 3",
        f"{submit}; false",
        "echo $ANSWER > answer",
        f"{submit}; cat answer",
    ]
    model = DeterministicModel(outputs=[make_output("", [{"command": each}]) for each in commands])
    agent = DefaultAgent(model, environment, system_template="{{system}}", instance_template="", cost_limit=0)
    assert agent.run("task") == {"exit_status": "Submitted", "submission": "42\n"}
    assert agent.messages[0]["content"] == "Linux"
    assert "3</returncode>\n<output>\n/testbed\nfrom here\nlast\n" in agent.messages[3]["content"]
    assert agent.serialize()["info"]["config"]["environment"]["cwd"] == "/testbed"

    late = environment.execute({"command": "sleep 600"}, timeout=0.2)
    assert (late["returncode"], late["extra"]["exception_type"]) == (-1, "TimeoutExpired")
    assert "NUL" in environment.execute({"command": "echo \0"})["exception_info"]
    del agent, environment
    gc.collect()
    assert client.actors() == []


def test_a_docker_setting_that_would_have_no_effect_is_refused(make, client):
    with pytest.raises(substrate.InvalidArgument, match="run_args"):
        make(run_args=["--network=none"])
    assert client.actors() == []
