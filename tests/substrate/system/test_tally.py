import pytest

from substrate.system.tally import Tally


def test_a_key_is_present_until_its_last_block_ends():
    tally = Tally()
    with tally.counting("a"):
        with pytest.raises(KeyError), tally.counting("a"), tally.counting("b"):
            assert tally == {"a": 2, "b": 1}
            raise KeyError
        assert tally == {"a": 1}
    assert tally == {}


def test_an_amount_of_nothing_leaves_no_key():
    tally = Tally()
    tally.add("a", 5)
    tally.add("b", 0)
    tally.remove("c", 0)
    tally.remove("a", 2)
    assert tally == {"a": 3}
