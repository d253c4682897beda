import pytest

from substrate.cluster.autoscaling import (
    ASK_AGAIN_SECONDS,
    CALM_SECONDS,
    LONG_SECONDS,
    Growth,
    residents_on_node,
)
from substrate.cluster.home import Home
from substrate.errors import InvalidArgument
from substrate.model.settings import Settings

JOINED = {"ray": "auto", "redis": "redis://records", "store": "s3://bucket/ax"}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"redis": ""}, "--redis"),
        ({"redis": "unix:///run/redis.sock"}, "--redis"),
        ({"store": ""}, "--store"),
        ({"store": "/var/ax"}, "--store"),
        ({"ray": "", "idle_node_timeout": 60}, "need --ray"),
        ({"min_nodes": 0}, "--min-nodes"),
        ({"no_auth": True}, "--no-auth"),
        ({"ray": "", "advertise": "10.0.0.1"}, "need --ray"),
        ({"ray": "", "proxy_listen": "127.0.0.1:8003"}, "--router-listen"),
        ({"proxy_listen": "0.0.0.0:8003"}, "in the clear"),
    ],
)
def test_settings_that_other_nodes_could_not_use_are_refused(change, cause):
    Settings("home", **JOINED).validate()
    with pytest.raises(InvalidArgument, match=cause):
        Settings("home", **JOINED | change).validate()


def test_servers_with_the_same_key_make_the_same_token(tmp_path_factory):
    first, second, third = (Home(tmp_path_factory.mktemp("home")) for _ in range(3))
    assert first.token(b"key") == second.token(b"key") != third.token(b"other")


def requests(queue, nodes=4):
    """By second, for a queue given as (waiting, oldest wait) in each."""
    growth = Growth()
    answers = {now: growth.observe(now, *sample, nodes, 8) for now, sample in enumerate(queue)}
    return {now: more for now, more in answers.items() if more is not None}


def test_a_long_queue_asks_and_a_calm_one_gives_up():
    assert requests([(20, 3)] * 20 + [(0, 0)] * 60) == {LONG_SECONDS: 3, 19 + CALM_SECONDS: 0}


def test_bursts_and_queues_that_move_ask_for_nothing():
    assert requests([(500, 3), (500, 3), (0, 0)] * 20) == requests([(500, 0.2)] * 60) == {}


def test_a_step_at_most_doubles_the_cluster_and_starts_an_empty_one():
    assert requests([(999, 9)] * 70) == {LONG_SECONDS: 4, LONG_SECONDS + ASK_AGAIN_SECONDS: 4}
    assert requests([(999, 9)] * 10, nodes=0) == {LONG_SECONDS: 1}


def test_a_node_holds_what_its_memory_and_its_cap_allow():
    assert residents_on_node(8192, 16 << 30, 64 << 20) == 256
    assert residents_on_node(4, 16 << 30, 64 << 20) == residents_on_node(4, 0, 0) == 4
    assert residents_on_node(8192, 1 << 30, 2 << 30) == 1
