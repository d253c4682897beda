import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from ax_api.cli import session as module
from substrate.client.endpoint import Endpoint
from substrate.errors import Timeout
from substrate.proto import control_pb2 as pb
from substrate.proto import control_pb2_grpc


def test_a_call_to_a_stalled_server_ends_at_the_default_deadline(monkeypatch):
    class Stalled(control_pb2_grpc.ControlServicer):
        def GetCluster(self, request, context):
            time.sleep(1)
            return pb.Cluster()

    server = grpc.server(ThreadPoolExecutor(2))
    control_pb2_grpc.add_ControlServicer_to_server(Stalled(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    monkeypatch.setattr(module, "QUICK", 0.2)
    session = module.Session()
    session.endpoint = Endpoint.find(f"127.0.0.1:{port}")
    try:
        with pytest.raises(Timeout):
            session.control.GetCluster(pb.Empty())
        assert session.control.GetCluster(pb.Empty(), timeout=None) == pb.Cluster()
    finally:
        server.stop(None)
