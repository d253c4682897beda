"""The Control gRPC service."""

from substrate.server.control.actors import ActorCalls
from substrate.server.control.cluster import ClusterCalls
from substrate.server.control.files import FileCalls
from substrate.server.control.objects import ObjectCalls
from substrate.server.control.processes import ProcessCalls
from substrate.server.control.resources import ResourceCalls
from substrate.server.control.store import StoreCalls
from substrate.server.control.tokens import TokenCalls


class Control(
    ActorCalls, ClusterCalls, FileCalls, ObjectCalls, ProcessCalls, ResourceCalls, StoreCalls, TokenCalls
):
    pass
