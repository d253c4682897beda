"""Made-up images. tests/substrate/egress/test_handshakes.py has real ones."""

from fuzz.kernel import FIELDS, TABLE, endpoint, type_entry
from substrate.sandbox.gvisor.kernel_image import Kind, numbers, tcp_states


def test_each_sockets_state_is_found_behind_any_kind_of_field():
    sockets = [endpoint(state, field) for state, field in enumerate(FIELDS, 1)]
    assert list(tcp_states(TABLE + b"other objects".join(sockets))) == [1, 2, 3, 4, 5]


def test_type_ids_count_from_the_start_of_their_own_table():
    earlier_table = numbers(1 << 63 | 2) + type_entry(b"pkg/cpuid.FeatureSet", b"Function")
    assert list(tcp_states(earlier_table + TABLE + endpoint(2))) == [2]
    assert list(tcp_states(earlier_table + endpoint(2))) == []


def test_data_that_looks_like_a_socket_hides_no_real_one():
    assert list(tcp_states(TABLE + endpoint(1, numbers(Kind.MAP)) + endpoint(2))) == [2]
