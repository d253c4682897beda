"""The chaos run's checker accepts what is allowed, and names each broken promise."""

import pytest

from bench.chaos.history import History, Violation


@pytest.fixture
def history():
    """`a` is saved, `b` is not, `c` got no answer, and `d` is being sent."""
    return History("actor", ["a", "b"], durable=1, unsure={"c", "d"}, rollbacks=1)


@pytest.mark.parametrize(("state", "losses"), [("abd", 0), ("abcd", 0), ("abdc", 0), ("ad", 1), ("abcd", 1)])
def test_allowed(history, state, losses):
    history.warnings = losses
    history.seen("d", [*state], [*state], 1 + losses)
    assert history.words == [*state]


@pytest.mark.parametrize(
    ("ram", "file", "rollbacks", "warnings", "complaint"),
    [
        ("abd", "ad", 1, 0, "disagree"),
        ("abd", "abd", 0, 0, "before a rollback"),
        ("d", "d", 2, 1, "acknowledged snapshot"),
        ("ad", "ad", 1, 0, "silence"),
        ("abxd", "abxd", 1, 0, "has appeared"),
        ("abdd", "abdd", 1, 0, "twice"),
        ("abc", "abc", 1, 0, "another request"),
        ("ad", "ad", 2, 0, "not told"),
        ("ad", "ad", 2, 2, "more rollbacks"),
    ],
)
def test_broken(history, ram, file, rollbacks, warnings, complaint):
    history.warnings = warnings
    with pytest.raises(Violation, match=complaint):
        history.seen("d", [*ram], [*file], rollbacks)
