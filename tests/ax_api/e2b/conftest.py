import functools
import secrets

import pytest

from ax_api.e2b import api_keys
from tests.support.e2b import variables

_variables = functools.cache(variables)


def _point(patch, cluster, atespace):
    key = {"E2B_API_KEY": api_keys.encode(atespace, cluster.endpoint.token)}
    for name, value in (_variables(cluster) | key).items():
        patch.setenv(name, value)
    import e2b

    return e2b


@pytest.fixture
def e2b_env(cluster, client, monkeypatch):
    """The newest `e2b` package, acting in the atespace of `client`."""
    return _point(monkeypatch, cluster, client.atespace)


@pytest.fixture(scope="module")
def sandbox(cluster):
    """One sandbox for a whole module."""
    with pytest.MonkeyPatch.context() as patch:
        e2b = _point(patch, cluster, f"t-{secrets.token_hex(4)}")
        made = e2b.Sandbox.create(timeout=3600, envs={"WHOLE": "sandbox", "BOTH": "sandbox"})
    with made:
        yield made
