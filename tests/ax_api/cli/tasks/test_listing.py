from ax_api.cli.tasks.listing import as_tree
from ax_api.cli.tasks.logs import with_prefix
from ax_api.proto import ax_pb2 as ax
from substrate.worker.sandbox.log_files import start_of_tail


def tree(**parents):
    tasks = [ax.Task(metadata={"name": name}, status={"parent": parent}) for name, parent in parents.items()]
    return [branch + task.metadata.name for branch, task in as_tree(tasks)]


def test_children_stand_below_their_parent_and_none_is_left_out():
    assert tree(a="lead", b="lead", c="a", lead="", z="gone") == ["lead", "├─a", "│ └─c", "└─b", "z"]
    assert sorted(tree(a="b", b="a", c="c")) == ["a", "b", "c"]


def test_each_line_gets_one_prefix_however_the_log_is_cut():
    for cut in range(7):
        assert b"".join(with_prefix(b"> ", [b"a\n\nb c"[:cut], b"a\n\nb c"[cut:]])) == b"> a\n> \n> b c\n"


def test_a_tail_is_the_last_lines():
    for log in (b"", b"\n", b"a", b"a\nb", b"\n\na\n\nb\n"):
        lines = log.splitlines(keepends=True)
        for count in range(7):
            assert log[start_of_tail(log, count) :] == b"".join(lines[max(len(lines) - count, 0) :])
