import pytest

from ax_api.cli.top import RecentCalls, tables, totals
from substrate.proto import control_pb2 as pb


def resident(name, **figures):
    return pb.Resident(**{"atespace": "default", "name": name, "state": "Running"} | figures)


def test_each_actor_has_a_row_and_the_busiest_come_first():
    residents = [
        resident("[bold]\x1b", frozen=True, resident_memory=5 << 20),
        resident("coming", atespace="team", state="Resuming"),
        resident("busy", cpu=1.5, resident_memory=1 << 20, unsaved=True, priority=7),
    ]
    figures = {"running": 2, "frozen": 1, "memory_used": 6 << 20, "memory_capacity": 1 << 30}
    workers = [pb.Worker(name="w0", slots=3, residents=residents, oldest_unsaved=12.5, **figures)]
    assert [line.split() for line in tables(workers) if line.startswith("w0")] == [
        ["w0", "Ready", "3", "2", "1", "0", "6.0MiB/1.0GiB", "12s"],
        ["w0", "busy", "running", "1.50", "1.0MiB", "yes", "7"],
        ["w0", "team/coming", "resuming", "0.00", "0B", "no", "0"],
        ["w0", r"[bold]\x1b", "frozen", "0.00", "5.0MiB", "no", "0"],
    ]
    assert "bold" in tables(workers, "memory")[-3]


@pytest.mark.parametrize("height", [8, 19, 60])
@pytest.mark.parametrize("workers", [1, 2, 100])
def test_on_a_small_screen_it_says_what_it_leaves_out(workers, height):
    residents = [resident(f"{'long' * 14}-{number}", cpu=number / 100) for number in range(300)]
    lines = tables([pb.Worker(name=f"w{n}", residents=residents) for n in range(workers)], height=height)
    shown = [line for line in lines if "long-" in line]
    assert len(lines) == height and max(map(len, lines)) <= 80 and "long-299" in shown[0]
    assert lines[-1].startswith(f"... and {300 * workers - len(shown)} more")
    assert workers < 100 or any("emptier workers" in line for line in lines)


def test_hit_rates_in_all_and_in_the_last_minute():
    cluster = pb.Cluster(pid=1, actors_by_tier={"frozen": 2}, calls_by_tier={"stored": 1, "frozen": 3})
    assert totals(cluster, [pb.Worker(oldest_unsaved=7)], {}) == [
        "Actors: 2 (2 frozen)   Queued: 0",
        "Oldest unsaved work: 7s",
        "Hits in all: 75.0% frozen, 25.0% stored of 4 calls",
        "Last minute: no calls",
    ]
    recent = RecentCalls()
    assert not recent.add(0, {"frozen": 10})
    assert recent.add(50, {"frozen": 15}) == {"frozen": 5}
    assert recent.add(100, {"frozen": 16, "stored": 1}) == {"frozen": 1, "stored": 1}
    assert not recent.add(101, {"stored": 2})  # A new leader.


def test_on_a_terminal_it_follows_the_actors_until_ctrl_c(ax):
    with ax.terminal("top") as terminal:
        terminal.expect("Last minute: ")
        box = ax.cluster.connect(atespace=ax.atespace).create("newcomer")
        box.resume()
        terminal.expect("newcomer")
        box.delete()
        terminal.type("\x03")
        terminal.expect(r"\x1b\[\?25h")  # The cursor is back.
        assert terminal.process.wait(10) == 130
