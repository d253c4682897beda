import json

import yaml

from tests.support.command import task

# These Tasks wait for a Workspace that never comes, so they need no sandbox.
WAITING = {"workspaces": [{"name": "absent"}]}
GATEWAY = json.dumps({"kind": "Gateway", "metadata": {"name": "closed"}}) + "\n"


def test_outcomes_come_in_file_order_and_notes_on_stderr(ax):
    manifest = task("a", gateway={"name": "closed"}, **WAITING) + GATEWAY + task("b", **WAITING)
    assert ax("apply", "--dry-run=server", "-f", "-", input=manifest).count("created (dry run)") == 3
    done = ax.run("apply", "-f", "-", input=manifest)
    assert done.stdout == b"task.ax.io/a created\ngateway.ax.io/closed created\ntask.ax.io/b created\n"
    assert done.stderr.decode().splitlines() == [
        'Note: task "a" has no egress, since Gateway "closed" allows no hosts.',
        'Note: task "b" has no egress, since no Gateway is bound.',
    ]
    printed = ax("get", "task", "a")
    assert yaml.safe_load(printed)["spec"]["gateway"] == {"name": "closed"}
    assert ax("apply", "-f", "-", input=printed) == "task.ax.io/a unchanged\n"
    assert (
        ax("apply", "-f", "-", input=task("b", labels={"x": "y"}, **WAITING)) == "task.ax.io/b configured\n"
    )


def test_an_unchanged_resource_is_not_sent(ax):
    """An Update would store this other creation time."""
    ax("apply", "-f", "-", input=GATEWAY)
    stored = ax.json("get", "gateway", "closed")
    again = stored | {"metadata": stored["metadata"] | {"creationTimestamp": "2001-01-01T00:00:00Z"}}
    assert ax("apply", "-f", "-", input=json.dumps(again)) == "gateway.ax.io/closed unchanged\n"
    assert ax.json("get", "gateway", "closed") == stored


def test_a_mistake_in_the_last_file_stops_the_first(ax, tmp_path):
    (tmp_path / "1.yaml").write_text(GATEWAY)
    (tmp_path / "2.yaml").write_text("kind: Task\nspce: {}\n")
    assert ax.fails("apply", "-f", "1.yaml", "2.yaml", cwd=tmp_path).startswith(
        "Error: 2.yaml:2: unknown key"
    )
    assert ax("get", "gateways") == "NAME   ATESPACE   LISTENERS   EGRESS-HOSTS\n"


def test_a_task_that_the_server_refuses_is_named_and_those_before_it_are_applied(ax):
    token = ax("token", "create", "ci").strip()
    tasks = [task(name, **WAITING) for name in "abcde"]
    tasks[3] = task(
        "d", image="oci-archive:/no/such.tar", **WAITING
    )  # Only an administrator may name a file.
    done = ax.cluster.ax(
        "apply", "-a", ax.atespace, "-f", "-", input="".join(tasks), env={"AX_TOKEN": token}, check=False
    )
    assert done.stdout.split()[::2] == ["task.ax.io/a", "task.ax.io/b", "task.ax.io/c"]
    assert done.returncode == 1 and done.stderr.startswith("Error: <stdin>:4: ")


def test_lists_page_and_select(ax):
    names = [f"t{number:02}" for number in range(60)]
    tasks = (task(name, labels={"odd": str(index % 2)}, **WAITING) for index, name in enumerate(names))
    ax("apply", "-f", "-", input="".join(tasks))
    assert ax("get", "tasks", "-o", "name").split() == [f"task.ax.io/{name}" for name in names]
    assert ax("get", "tasks", "-a", "elsewhere", "-A", "-l", "odd=1").count(f" {ax.atespace} ") == 30
    assert len(ax("delete", "tasks", "-l", "odd!=1").splitlines()) == 30
    assert [item["metadata"]["name"] for item in ax.json("get", "Tasks")["items"]] == names[1::2]


def test_deleting_what_is_missing(ax):
    ax("apply", "-f", "-", input=task("a", **WAITING))
    done = ax.run("delete", "task/absent", "task/a")
    assert (done.returncode, done.stdout) == (1, b"task.ax.io/a deleted\n")
    assert b'task "absent" not found' in done.stderr
    assert ax("delete", "task", "a", "--ignore-not-found") == ax("delete", "model", "absent") == ""


def test_a_gateway_that_allows_nothing_gets_a_note_by_itself(ax):
    done = ax.run("apply", "-f", "-", input=GATEWAY)
    assert done.stderr == b'Note: Gateway "closed" allows no hosts, so its Tasks have no egress.\n'
