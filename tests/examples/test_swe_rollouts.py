"""The example with two patches, on a base that lacks only sudo. `python -m bench swe` runs it whole."""

import pytest

from bench import swe


@pytest.mark.timeout(900)
def test_a_dockerfile_is_built_and_patches_are_tested_through_e2b(cluster, client, tmp_path):
    with swe.servers(tmp_path, small=True) as options:
        swe.build(cluster.environ, [*options, "-a", client.atespace])
    right, wrong = swe.roll_out(cluster.environ, client.atespace, 2, tmp_path / "results.jsonl")
    assert right["failures"] == 0 < wrong["failures"]
    assert client.actors() == []
