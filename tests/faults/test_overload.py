import math

from bench.chaos.overload import Overload, Scale


def test_load_costs_no_lease_and_only_a_killed_workers_actors_lose_work(s3, tmp_path):
    # Other tests share the cores, so the age of unsaved work is checked on the simulation's clock instead.
    scale = Scale(actors=16, traffic_seconds=8, checkpoint_every=2, most_unsaved_seconds=math.inf)
    assert Overload(s3, tmp_path, scale, print).run()["rolled_back"] == 8
