"""The reader of runsc's images, fed what an actor can put after the table of types."""

from __future__ import annotations

from substrate.sandbox.gvisor.kernel_image import ENDPOINT, Kind, chunk, numbers, tcp_states


def type_entry(name: bytes, *fields: bytes) -> bytes:
    texts = [numbers(len(text)) + chunk(text) for text in (name, *fields)]
    return numbers(Kind.TYPE) + texts[0] + numbers(len(fields)) + b"".join(texts[1:])


def endpoint(state: int, first_field: bytes = numbers(Kind.NIL)) -> bytes:
    return numbers(Kind.STRUCT, 2, Kind.FIELDS, 2) + first_field + numbers(Kind.UINT, state)


TABLE = numbers(1 << 63 | 300) + type_entry(b"pkg/other.Type") + type_entry(ENDPOINT, b"first", b"state")
FIELDS = [
    numbers(Kind.ARRAY, 3, Kind.UINT, 1, 500, 3),
    numbers(Kind.ARRAY, 1 << 60, Kind.NIL),
    numbers(Kind.REF, 900, 2, 4, 9) + chunk(b"Queue") + numbers(1, 4, 0, 7, 2, 8, 0, 9),
    numbers(Kind.INTERFACE, 1, 0, 7, Kind.STRUCT, 7, Kind.NO_FIELDS),
    numbers(Kind.STRUCT, 1, Kind.FIELDS, 2, Kind.BOOL, 1, Kind.STRING, 2) + chunk(b"hi"),
]


def objects(data: bytes) -> None:
    """Nothing is raised, and a socket before the data is still seen."""
    first, *_ = tcp_states(TABLE + endpoint(3) + data)
    assert first == 3


TARGETS = {"objects": (objects, [endpoint(1, field) for field in FIELDS])}
