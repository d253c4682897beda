"""Talks to a Task's metadata address as its program would. The router reaches that on the Task's port."""

import json

from substrate import AlreadyExists, InvalidArgument, NotFound, PermissionDenied
from tests.ax_api.controller.rig import sh

AX = "/metadata/v1alpha1/ax"
ERRORS = {each.http_status: each for each in (InvalidArgument, PermissionDenied, NotFound, AlreadyExists)}


class Sandbox:
    def __init__(self, rig, name):
        self.rig, self.name = rig, name
        rig.reach(name, "Running")
        self.actor = rig.client.get(name)

    @classmethod
    def start(cls, rig, name, **spec):
        rig.apply("Task", name, **spec)
        return cls(rig, name)

    def request(self, method, path, **options):
        reply = self.actor.request(method, f"{AX}/{path}", timeout=120, **options)
        if error := ERRORS.get(reply.status_code):
            raise error(reply.text)
        return reply

    def get(self, path):
        return self.request("GET", path)

    def post(self, path, body):
        return self.request("POST", path, json=body)

    def child(self, name, script="", **spec):
        spec |= {"command": sh(script)} if script else {}
        return self.post("children", {"kind": "Task", "metadata": {"name": name}, "spec": spec}).json()

    def sh(self, script):
        return self.actor.exec(sh(script), timeout=120).stdout.decode()


def asking(action):
    return f"curl -sS -d '{json.dumps({'action': action})}' $AX_METADATA_URL{AX}/approvals"


def pending(rig, name, other_than=""):
    task = rig.until(name, lambda task: task.status.pending_approval.id not in ("", other_than))
    return task.status.pending_approval
