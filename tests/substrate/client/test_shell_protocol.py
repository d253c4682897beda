import random

from substrate.client.process import Capture
from substrate.client.shell_protocol import Framed


def test_output_is_found_however_the_stream_is_cut():
    for seed in range(300):
        rng = random.Random(seed)
        parts = [b"\x1e", b"\x1eabc", b"\x1eabc 1x", b"\x1eother 000\x1e", b"\n", b"text"]
        body = b"".join(rng.choices(parts, k=rng.randrange(8)))
        stream = b"before\x1eabc 999\x1e" + body + b"\x1eabc 042\x1eafter\x1eabc 000\x1e"
        framed = Framed("abc", Capture())
        while stream:
            size = rng.randint(1, 12)
            framed.add(stream[:size])
            stream = stream[size:]
        assert (framed.inner.data, framed.status) == (body, 42), seed
