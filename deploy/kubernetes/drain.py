"""Runs before a worker pod stops: suspends its actors, and waits for its proxy's connections to end."""

import socket
from concurrent.futures import ThreadPoolExecutor

import substrate
from substrate.proto.control_pb2 import WorkerRef
from substrate.proto.control_pb2_grpc import ControlStub

with substrate.connect() as client, client.endpoint.channel() as channel, ThreadPoolExecutor(64) as threads:
    here = [each.name for each in client.workers() if each.node.startswith(f"{socket.gethostname()}/")]

    def drain(name: str) -> None:
        ControlStub(channel).DrainWorker(WorkerRef(name=name), metadata=client.endpoint.metadata)

    # All at once, or an actor might only move to the pod's next worker.
    list(threads.map(drain, here))
