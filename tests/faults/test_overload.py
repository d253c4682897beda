from bench.chaos.overload import Overload, Scale


def test_load_costs_no_lease_and_only_a_killed_workers_actors_lose_work(s3, tmp_path):
    scale = Scale(actors=16, traffic_seconds=8, checkpoint_every=2)
    assert Overload(s3, tmp_path, scale, print).run()["rolled_back"] == 8
