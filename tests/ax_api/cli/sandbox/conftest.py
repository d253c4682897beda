import uuid

import pytest

from tests.support.command import Command, task


@pytest.fixture(scope="module")
def ax(cluster):
    """An atespace with the Task `box`, which has printed a control code and then idles."""
    script = r"printf 'a\033]0;title\007\377z\n'; exec sleep 600"
    with Command(cluster, f"sandbox-{uuid.uuid4().hex[:8]}") as command:
        command("apply", "-f", "-", input=task("box", "sh", "-c", script, debug=True))
        command("wait", "box", "--for", "Ready")
        yield command
