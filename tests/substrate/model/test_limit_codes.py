import pytest

from substrate import errors
from substrate.model.limits import Limit, error_for, job_failure


@pytest.mark.parametrize("limit", Limit)
@pytest.mark.parametrize("detail", ["", "DiskLimit: it says so", "a\nProcessLimit: b"])
def test_a_reason_gives_back_its_code_whatever_its_detail(limit, detail):
    assert Limit.of(limit.reason(detail)) is limit


@pytest.mark.parametrize("reason", ["", "OOMKilled", "it printed OOMKilled: no", "Other: NodeFull: no"])
def test_other_text_has_no_code(reason):
    assert Limit.of(reason) is None and job_failure(reason) == ""
    assert error_for(errors.RolledBack, reason) is errors.RolledBack


def test_only_an_actors_own_limit_changes_the_error():
    assert error_for(errors.StartFailed, Limit.DISK.reason("x")) is errors.StartFailedByLimit
    assert error_for(errors.StartFailed, Limit.NODE_DISK.reason("x")) is errors.StartFailed
    assert error_for(errors.Corrupt, Limit.DISK.reason("x")) is errors.Corrupt
    assert job_failure(Limit.NODE_MEMORY.reason("x")) == "OOMKilled"
