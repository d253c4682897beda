from ax_api.cli.resources import kinds
from ax_api.cli.resources.labels import Selector
from substrate.proto import control_pb2 as pb
from tests.support.command import task


def test_lists_take_as_many_pages_as_they_need(ax, monkeypatch):
    names = [f"n{number}" for number in range(7)]
    session = ax.session
    ax("apply", "-f", "-", input="".join(task(name, workspaces=[{"name": "absent"}]) for name in names))
    for name in names:
        session.control.CreateActor(pb.CreateActorRequest(atespace=ax.atespace, name=name))
    monkeypatch.setattr(kinds, "PAGE_SIZE", 3)
    for kind in (kinds.TASK, kinds.ACTOR):
        assert [kind.metadata(one).name for one in kind.select(session, ax.atespace, Selector())] == names
