"""Reports approvals and child Tasks to the audit log, the Task's trace and the metrics."""

from __future__ import annotations

from collections.abc import Iterable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from ax_api.resources.records import Approval, TaskRecord
from substrate.control.api.extension import Context

WAIT_BUCKETS = (1, 10, 60, 300, 900, 3600, 4 * 3600, 24 * 3600)


class Reports:
    def __init__(self, context: Context, tools: Iterable[str]) -> None:
        self._context = context
        own = self.metrics = CollectorRegistry(auto_describe=True)
        self._approvals = Counter("ax_approvals", "Requests and decisions.", ["event"], registry=own)
        self.waiting = Gauge("ax_approvals_waiting", "Connections that wait for a decision.", registry=own)
        self._seconds = Histogram(
            "ax_approval_seconds", "From a request to its decision.", registry=own, buckets=WAIT_BUCKETS
        )
        self.children = Counter("ax_child_requests", "Requests for a child Task.", ["outcome"], registry=own)
        self.tool_calls = Counter("ax_mcp_tool_calls", "Calls to the MCP server.", ["tool"], registry=own)
        # Prometheus sees no increase in a series that first appears at 1.
        for counter, values in (
            (self._approvals, ("requested", "approved", "denied")),
            (self.children, ("created", "existing", "refused")),
            (self.tool_calls, tools),
        ):
            for value in values:
                counter.labels(value)

    def requested(self, task: TaskRecord, approval: Approval) -> None:
        self._approvals.labels("requested").inc()
        details = {"id": approval.id, "action": approval.action}
        self.audit(task, "RequestApproval", task.resource.metadata.name, **details)
        self._trace(task, "approval", event="requested", **details)

    def decided(self, task: TaskRecord, approval: Approval) -> None:
        """The API audits the call that decided."""
        self._approvals.labels(event := approval.state.lower()).inc()
        self._seconds.observe(max(approval.decided_at - approval.requested_at, 0))
        details = {"id": approval.id, "action": approval.action}
        self._trace(task, "approval", event=event, **details, by=approval.decided_by, reason=approval.reason)

    def created(self, parent: TaskRecord, child: str) -> None:
        self.children.labels("created").inc()
        self._trace(parent, "child", event="created", child=child)

    def audit(self, caller: TaskRecord, method: str, name: str, **details: str) -> None:
        """Log a change that a sandbox made. Refusals are left out, or a loop could flood the log."""
        metadata = caller.resource.metadata
        subject = {"atespace": metadata.atespace, "name": name, **details}
        self._context.audit(f"task:{metadata.atespace}/{metadata.name}", method, subject, "ok")

    def _trace(self, task: TaskRecord, kind: str, **fields: str) -> None:
        metadata = task.resource.metadata
        self._context.trace(metadata.atespace, metadata.name, task.intent.uid, kind, **fields)
