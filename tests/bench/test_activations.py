"""The benchmark of activations at a tiny size, so that its simulated workers keep up with the protocol."""

from bench import activations
from bench.harness import Bench


async def test_each_call_wakes_one_actor_and_evicts_another(s3, tmp_path):
    size = activations.Size(workers=2, slots_each=16, callers=(16,))
    async with activations.rig(Bench(s3, tmp_path, quick=True), size, is_ours=True) as rig:
        for interface in activations.INTERFACES.values():
            before = rig.workers.evictions
            point = await rig.measure(interface, callers=16, seconds=120, most=3 * size.slots)
            assert point.activations >= 3 * size.slots
            assert rig.workers.evictions - before >= point.activations - point.callers
