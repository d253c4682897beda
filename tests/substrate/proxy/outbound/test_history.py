import pytest

from substrate.proxy.outbound.models.history import History


def test_an_actor_is_expected_to_wait_as_long_as_its_own_calls_take_or_else_its_models():
    now, hints = 0.0, []
    history = History(lambda: now)

    def call(actor, model, seconds, fails=False):
        nonlocal now
        hints.clear()
        with history.waiting(actor, model, lambda *hint: hints.append(hint)):
            now += seconds
            if fails:
                raise ConnectionError
        return hints

    assert call("a", "default/slow", 40) == [("a", 0)]
    assert call("b", "default/slow", 10) == [("b", 40), ("b", 0)]
    with pytest.raises(ConnectionError):
        call("a", "default/slow", 0, fails=True)
    assert hints == [("a", 40), ("a", 0)]
    assert call("a", "default/other", 1) == [("a", 40), ("a", 0)]
    assert call("c", "default/slow", 1) == [("c", pytest.approx(31)), ("c", 0)]
