import random

from tests.snapshot.rig import PAGE, files_in


async def test_over_a_thousand_cycles_storage_stays_within_twice_the_live_data(rig):
    rng = random.Random(1)
    pages = [rng.randbytes(PAGE) for _ in range(48)]
    files = {str(name): rng.randbytes(20_000) for name in range(4)}
    live = len(pages) * PAGE + sum(map(len, files.values()))
    snapshot = await rig.stored({"ram": b"".join(pages)}, files)
    checkout = await rig.node.checkout(snapshot, shared=False)
    for cycle in range(1000):
        for _ in range(rng.choice([1, 2, 20])):
            pages[rng.randrange(len(pages))] = rng.randbytes(PAGE)
        if cycle % 7 == 0:
            name = rng.choice(list(files))
            files[name] = rng.randbytes(20_000)
            (checkout.layers["/w"].upper / name).write_bytes(files[name])
        snapshot = await rig.save(checkout, {"ram": b"".join(pages)}, replaces=snapshot)
        await rig.collect()
        assert sum(rig.packs().values()) <= 2 * live, cycle
    await checkout.close(keep=False)
    cold = await rig.cold(snapshot)
    assert (files_in(cold.ram_dir), files_in(cold.layers["/w"].upper)) == ({"ram": b"".join(pages)}, files)
