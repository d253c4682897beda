import pytest

from ax_api.cli.resources.labels import Selector
from substrate import InvalidArgument

LABELS = {"team": "a", "ax.io/stage": "dev"}


@pytest.mark.parametrize(
    ("text", "matches"),
    [
        ("team=a", True),
        ("team == a, ax.io/stage=dev", True),
        ("team=a,team=b", False),
        ("team!=a", False),
        ("other!=a", True),
        ("team,!other", True),
        ("other=", False),
        ("team in (b, a),ax.io/stage notin (prod)", True),
    ],
)
def test_selectors(text, matches):
    assert Selector.parse(text).matches(LABELS) == matches


def test_the_server_gets_only_equalities():
    assert Selector.parse("a=1,b!=2,c,d in (1,2)").equalities == {"a": "1"}


@pytest.mark.parametrize("text", ["", "a=1,", "a:1", "=1"])
def test_a_bad_selector_never_means_everything(text):
    with pytest.raises(InvalidArgument):
        Selector.parse(text)
