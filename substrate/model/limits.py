"""The codes of the limits for which a sandbox is ended, and the errors that follow from them. No I/O.

A reason is stored and sent as `CODE: detail`, so the code lasts as long as the record does. Only this module
writes or reads that form.
"""

from __future__ import annotations

import re
from enum import Enum
from typing import Any, TypeVar

from substrate import errors


class Limit(Enum):
    MEMORY = "OOMKilled"
    DISK = "DiskLimit"
    PROCESSES = "ProcessLimit"
    # The node ran short, and the actor was within its own limits.
    NODE_MEMORY = "OOMKilled: NodeFull"
    NODE_DISK = "DiskLimit: NodeFull"

    def reason(self, detail: object) -> str:
        return f"{self.value}: {detail}"

    @classmethod
    def of(cls, reason: str) -> Limit | None:
        """The limit whose code a reason has. Its detail counts for nothing."""
        code = _CODE.match(reason)
        return _BY_CODE.get(code[1]) if code else None


_CODE = re.compile(r"(\w+(?:: NodeFull)?): ")
_BY_CODE = {limit.value: limit for limit in Limit}
_OWN = (Limit.MEMORY, Limit.DISK, Limit.PROCESSES)
_JOB_FAILURES: dict[Limit | None, Limit] = {Limit.NODE_MEMORY: Limit.MEMORY, **{each: each for each in _OWN}}
_ERRORS_BY_LIMIT: dict[type[errors.Error], Any] = {
    errors.RolledBack: errors.RolledBackByLimit,
    errors.StartFailed: errors.StartFailedByLimit,
    errors.SuspendFailed: errors.SuspendFailedByLimit,
    errors.NoCapacity: errors.NoCapacityByLimit,
}
Kind = TypeVar("Kind", bound=errors.Error)


def is_own(reason: str) -> bool:
    return Limit.of(reason) in _OWN


def job_failure(reason: str) -> str:
    """The failure code of a job that hit a limit and would hit it again. Empty for any other reason."""
    failure = _JOB_FAILURES.get(Limit.of(reason))
    return failure.value if failure else ""


def error_for(kind: type[Kind], reason: str) -> type[Kind]:
    """`kind`, or its subclass for a limit that the actor broke."""
    return _ERRORS_BY_LIMIT.get(kind, kind) if is_own(reason) else kind
