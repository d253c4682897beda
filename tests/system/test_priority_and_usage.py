"""An actor's priority follows it everywhere, and its info says where it is and what it uses."""

import grpc
import pytest

import substrate
from substrate.proto import control_pb2 as pb
from substrate.proto import control_pb2_grpc
from tests.support.programs import eventually


def test_a_priority_passes_to_actors_from_templates_updates_restarts_and_forks(client):
    client.create_template("urgent", priority=7)
    actor = client.create(template="urgent")
    assert actor.info().priority == 7
    assert [client.create(template="urgent", priority=each).info().priority for each in (-3, 0)] == [-3, 0]

    with client.endpoint.channel() as channel:

        def update(**change):
            request = pb.UpdateActorRequest(actor=pb.Ref(atespace=client.atespace, name=actor.name), **change)
            shown = control_pb2_grpc.ControlStub(channel).UpdateActor(
                request, metadata=client.endpoint.metadata
            )
            assert shown.priority == shown.spec.priority
            return shown.priority

        assert update(labels=pb.Labels(labels={"a": "b"})) == update(access=pb.Access()) == 7
        assert update(priority=0) == 0
        assert update(restart_with=pb.ActorSpec(priority=9)) == 9
        with pytest.raises(grpc.RpcError, match="from -1000 to 1000"):
            update(priority=1001)
    assert actor.fork(1)[0].info().priority == 9
    client.delete_template("urgent")


@pytest.mark.parametrize("priority", [1001, -1001, 0.5, "high"])
def test_a_bad_priority_is_refused(client, priority):
    with pytest.raises(substrate.InvalidArgument, match="priority"):
        client.create(priority=priority)


def test_info_follows_an_actor_through_the_tiers(client):
    assert client.create().info().tier == "new"
    actor = client.spawn(list, priority=2)
    actor.call.append(1)
    info = eventually(lambda: (info := actor.info()).tier == "frozen" and info)
    assert info.priority == 2 and info.resident_memory > 0 and info.unsaved
    actor.checkpoint()
    eventually(lambda: not actor.info().unsaved)
    info = actor.suspend()
    assert (info.tier, info.resident_memory, info.unsaved) == ("stored", 0, False)
