import pytest

from tests.support.command import Command


@pytest.fixture
def ax(cluster, atespace):
    with Command(cluster, atespace) as command:
        yield command
