import pytest

from substrate.worker import node_memory as module
from substrate.worker.node_memory import MemoryUse, NodeMemory, choose_victim, node_memory

GIB = 1 << 30


def test_the_actor_furthest_over_its_request_is_blamed_for_a_full_node():
    uses = {
        "large": MemoryUse(6 * GIB, 5 * GIB),
        "greedy": MemoryUse(3 * GIB, GIB),
        "small": MemoryUse(1 << 20, GIB),
    }
    assert choose_victim(uses, 8 * GIB) == "greedy"
    assert choose_victim(uses, 10 * GIB) is None
    assert choose_victim({"large": MemoryUse(6 * GIB, 6 * GIB)}, 4 * GIB) is None


def test_a_small_node_keeps_a_smaller_reserve():
    assert NodeMemory(16 * GIB, 300 << 20).is_short
    assert not NodeMemory(16 * GIB, GIB).is_short
    assert not NodeMemory(2 * GIB, 300 << 20).is_short


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": "1000\n", "memory.stat": "anon 500\nfile 400\nshmem 100\n"},
        {"memory/memory.limit_in_bytes": "1000\n", "memory/memory.stat": "total_rss 500\ntotal_shmem 100\n"},
    ],
)
def test_a_containers_limit_counts_and_its_file_cache_does_not(tmp_path, monkeypatch, files):
    monkeypatch.setattr(module, "CGROUP", tmp_path)
    (tmp_path / "memory").mkdir()
    (tmp_path / "memory.max").write_text("max\n")
    assert node_memory().total > GIB
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert node_memory() == (1000, 400)


def test_other_programs_shrink_a_workers_share_before_the_node_is_short():
    assert NodeMemory(24 * GIB, 20 * GIB).share(8 * GIB, GIB, workers=2) == 8 * GIB
    pressed = NodeMemory(24 * GIB, GIB)
    assert not pressed.is_short and 3 * GIB < pressed.share(8 * GIB, 4 * GIB, workers=2) < 4 * GIB
    assert NodeMemory(4 * GIB, 3 * GIB).share(2 * GIB, 0, workers=2) == 2 * GIB
    assert NodeMemory(24 * GIB, 0).share(8 * GIB, 0, workers=2) > 0
