"""The audit log: who asked for which change, and how it ended. Of a request it takes only names."""

from __future__ import annotations

import json
import logging
from datetime import UTC, datetime
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import Any

from substrate.control.auth.tenancy import Caller
from substrate.model.names import DEFAULT_ATESPACE

FILE_BYTES, OLD_FILES = 32 << 20, 9
MAX_NAME = 100

# A method that is not named here is audited, so a new one cannot be forgotten.
_READS = ("Get", "List", "Watch", "Read")
# But for the first, these are an actor's traffic.
_OTHERS = ("Check", "Call", "Connect", "WriteProcess", "WriteProcessInput", "StreamProcessOutput")
# The fields that lead from a request to the message that names its subject.
_WRAPPERS = ("actor", "start", "file", "task", "gateway", "workspace", "model", "metadata")
# Of a decision, the log also keeps what was decided.
_DETAILS, _MAX_DETAIL = {"Approval": ("id", "action", "reason"), "DecisionRequest": ("id",)}, 4000
# Each Task of a batch gets a line. A refused batch changed nothing and may be of any size, so it gets one
# for each of its first few atespaces.
_BATCHES = {"UpdateTasks": "UpdateTask", "DeleteTasks": "DeleteTask"}
_REFUSALS = ("PermissionDenied", "InvalidArgument", "NoCapacity")
MAX_BATCH, _MOST_ATESPACES = 1000, 8


def is_change(method: str) -> bool:
    return not method.startswith(_READS) and method not in _OTHERS


def subject_of(message: Any) -> dict[str, str]:
    if message is None:
        return {}
    fields = message.DESCRIPTOR.fields_by_name
    for name in _WRAPPERS:
        if name in fields and fields[name].message_type:
            return subject_of(getattr(message, name))
    subject = {}
    if "atespace" in fields:
        subject["atespace"] = message.atespace[:MAX_NAME] or DEFAULT_ATESPACE
    if "name" in fields and message.name:
        subject["name"] = message.name[:MAX_NAME]
    for name in _DETAILS.get(message.DESCRIPTOR.name, ()):
        if value := getattr(message, name):
            subject[name] = value[:_MAX_DETAIL]
    return subject


class _File(RotatingFileHandler):
    def shouldRollover(self, record: logging.LogRecord) -> bool:
        """The base class looks the file up twice and formats the line once more, for each command."""
        return self.stream is not None and self.stream.tell() >= self.maxBytes


class AuditLog:
    def __init__(self, file: Path) -> None:
        self._handler = _File(file, maxBytes=FILE_BYTES, backupCount=OLD_FILES)

    def record(self, caller: Caller, method: str, request: Any, reply: Any, outcome: str) -> None:
        """Write a call's lines. `reply` supplies the subject's name if the server generated it."""
        if method not in _BATCHES:
            self.write(caller, method, subject_of(reply) | subject_of(request), outcome)
            return
        subjects = [subject_of(task) for task in request.tasks[:MAX_BATCH]]
        if outcome in _REFUSALS or len(request.tasks) > MAX_BATCH:
            for subject in list({each["atespace"]: each for each in subjects}.values())[:_MOST_ATESPACES]:
                self.write(caller, method, subject, outcome)
            return
        absent = {tuple(subject_of(task).values()) for task in getattr(reply, "not_found", ())}
        for subject in subjects:
            self.write(
                caller,
                _BATCHES[method],
                subject,
                "NotFound" if tuple(subject.values()) in absent else outcome,
            )

    def write(self, caller: Caller | str, method: str, subject: dict[str, str], outcome: str) -> None:
        time = datetime.now(UTC).isoformat(timespec="milliseconds")
        entry = {"time": time, "caller": str(caller), "method": method, **subject, "outcome": outcome}
        self._handler.handle(logging.makeLogRecord({"msg": json.dumps(entry)}))

    def close(self) -> None:
        self._handler.close()
