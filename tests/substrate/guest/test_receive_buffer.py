from random import Random

import pytest

from substrate.guest import frames
from substrate.guest.flow import Flow
from substrate.guest.receive_buffer import SMALLEST, ReceiveBuffer


@pytest.mark.parametrize("seed", range(10))
def test_frames_of_any_size_come_out_whole_however_reads_and_shrinks_fall(seed):
    random, buffer, parsed = Random(seed), ReceiveBuffer(), []
    sizes = [frames.MAX_PAYLOAD, *(random.randrange(1 << random.randrange(20)) for _ in range(40))]
    random.shuffle(sizes)
    sent = [(frames.DATA, number, random.randbytes(size)) for number, size in enumerate(sizes)]
    rest = memoryview(b"".join(frames.encode(*frame) for frame in sent))
    while rest:
        room = buffer.room()
        count = min(len(room), len(rest), 1 << random.randrange(22))
        room[:count], rest = rest[:count], rest[count:]
        buffer.add(count)
        arrived, size = frames.split(buffer.unparsed)
        buffer.consume(size)
        if random.random() < 0.2:
            buffer.shrink()
        parsed += [(kind, number, bytes(payload)) for kind, number, payload in arrived]
    assert parsed == sent
    buffer.shrink()
    assert len(buffer.room()) == SMALLEST


def test_what_an_outlet_leaves_is_taken_in_order_and_all_of_it_is_credited():
    random, credits, received = Random(0), [], bytearray()
    flow, data = Flow(1, credits.append), random.randbytes(3 * frames.WINDOW)

    def outlet(payload):
        received.extend(payload[: (count := random.choice([0, 1, len(payload)]))])
        return count

    flow.outlet = outlet
    for start in range(0, len(data), 5000):
        flow.receive(frames.DATA, data[start : start + 5000])
        if flow.can_take() and random.random() < 0.5:
            received += flow.take()
    assert received + flow.take() == data
    credited = sum(frames.COUNT.unpack(frame[frames.HEADER.size :])[0] for frame in credits)
    assert 0 <= len(data) - credited < frames.WINDOW // 4
