import pytest

from bench.usage import sampled
from tests.support.programs import eventually


def test_a_measurement_that_fails_fails_the_benchmark():
    left = [1, 2]
    with pytest.raises(ZeroDivisionError), sampled(lambda: 1 / (left.pop() - 1), 0.001):
        eventually(lambda: not left)
