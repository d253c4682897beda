import asyncio
from types import SimpleNamespace

import pytest

from snapshot.transfer import publisher


@pytest.mark.parametrize(
    ("is_short_of_cpu", "at_once", "late", "pauses"),
    [(True, 3, 2, 3), (True, 3, 9, 5), (True, 16, 0, 0), (True, 2, 0, 0), (False, 4, 0, 0)],
)
async def test_a_pack_waits_only_while_saves_keep_coming_and_cpu_is_short(
    rig, monkeypatch, is_short_of_cpu, at_once, late, pauses
):
    node = rig.new_node(is_short_of_cpu=lambda: is_short_of_cpu)
    checkouts = [await node.fresh([]) for _ in range(at_once + late)]
    saves, paused = [], []

    def save_next():
        saves.append(asyncio.create_task(rig.save(checkouts.pop(), {"state": b"x"})))

    async def pause(seconds):
        paused.append(seconds)
        if checkouts:
            save_next()
        await asyncio.sleep(0)

    monkeypatch.setattr(publisher, "asyncio", SimpleNamespace(**vars(asyncio) | {"sleep": pause}))
    monkeypatch.setattr(publisher, "_LATELY_SECONDS", 600)
    for _ in range(at_once):
        save_next()
    snapshots = [await save for save in saves]
    assert len(paused) == pauses
    assert len({(await rig.repository.catalog.locate(snapshot)).pack for snapshot in snapshots}) == 1
