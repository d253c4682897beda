"""Drives AX resources on a real cluster, in one atespace."""

import time
from contextlib import contextmanager, suppress

import grpc
import psutil
import pytest

from ax_api.proto import ax_pb2 as ax
from ax_api.proto.ax_pb2_grpc import AXExtensionsStub, AXStub, AXTeamStub
from ax_api.resources.status import condition
from substrate.errors import NotFound
from substrate.proto.control_pb2_grpc import ControlStub

PATIENCE = 60


def eventually(check, timeout=PATIENCE):
    deadline = time.monotonic() + timeout
    while not (result := check()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.05)
    return result


def reason(task, kind="Ready"):
    return found.reason if (found := condition(task.status, kind)) else None


def message(task, kind="Ready"):
    return condition(task.status, kind).message


def sh(script):
    return ["sh", "-c", script]


def kill_sandbox(rig, actor):
    """Kills every sandbox on the actor's worker."""
    [worker] = [each for each in rig.client.workers() if each.name == actor.info().worker]
    sandboxes = {}
    for process in psutil.Process(worker.pid).parent().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if process.cmdline()[:1] == ["runsc-sandbox"]:
                sandboxes[process] = process.status()
    # Pre-created sandboxes go first, or the wake that follows could take one just before it is killed.
    for process in sorted(sandboxes, key=lambda process: sandboxes[process] != psutil.STATUS_STOPPED):
        with suppress(psutil.NoSuchProcess):
            process.kill()


class Rig:
    def __init__(self, endpoint, channel, client, atespace):
        self.endpoint, self.client, self.atespace = endpoint, client, atespace
        self.stub, self.extensions = AXStub(channel), AXExtensionsStub(channel)
        self.control, self.team = ControlStub(channel), AXTeamStub(channel)

    def call(self, method, **fields):
        stub = self.extensions if hasattr(self.extensions, method) else self.stub
        request = getattr(ax, f"{method}Request")(**fields)
        if hasattr(request, "atespace") and "atespace" not in fields:
            request.atespace = self.atespace
        try:
            return getattr(stub, method)(request, metadata=self.endpoint.metadata, timeout=PATIENCE)
        except grpc.RpcError as error:
            raise self.endpoint.translate(error) from None

    def apply(self, kind, name, labels=None, **spec):
        metadata = {"name": name, "atespace": self.atespace, "labels": labels}
        return self.call(f"Update{kind}", **{kind.lower(): {"metadata": metadata, "spec": spec}})

    def task(self, name):
        return self.call("GetTask", name=name)

    def until(self, name, check):
        stream = self.call("WatchTask", name=name, follow=True)
        task = None
        try:
            for change in stream:
                if check(task := change.task):
                    return task
        except grpc.RpcError:
            pass
        finally:
            stream.cancel()
        pytest.fail(f"the Task never got there:\n{task}")

    def reach(self, name, phase):
        task = self.until(name, lambda task: task.status.phase in (phase, "Failed"))
        assert task.status.phase == phase, task.status
        return task

    def run(self, name, script, **spec):
        """What a Task printed, once it has completed."""
        self.apply("Task", name, command=sh(script), **spec)
        self.reach(name, "Completed")
        return self.logs(name)

    def logs(self, name):
        return self.client.get(name).logs().decode()

    def is_gone(self, name):
        try:
            self.task(name)
        except NotFound:
            return True
        return False

    def approvals(self):
        request = ax.ListApprovalsRequest(atespace=self.atespace)
        return list(self.team.ListApprovals(request, metadata=self.endpoint.metadata).approvals)

    def decide(self, method, approval, reason=""):
        request = ax.DecisionRequest(
            atespace=self.atespace, name=approval.name, id=approval.id, reason=reason
        )
        getattr(self.team, method)(request, metadata=self.endpoint.metadata)

    def helpers(self, role):
        return self.client.actors({"ax.io/role": role})


@contextmanager
def rig_on(cluster, atespace, tidy=True):
    with cluster.endpoint.channel() as channel, cluster.connect(atespace=atespace) as client:
        rig = Rig(cluster.endpoint, channel, client, atespace)
        yield rig
        for kind in ("Task", "Workspace") if tidy else ():
            for resource in getattr(rig.call(f"List{kind}s"), f"{kind.lower()}s"):
                with suppress(NotFound):  # A child goes with its parent.
                    rig.call(f"Delete{kind}", name=resource.metadata.name)


@pytest.fixture
def rig(cluster, atespace):
    with rig_on(cluster, atespace) as made:
        yield made
