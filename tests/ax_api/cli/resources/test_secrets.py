import pytest

from ax_api.cli.resources.secrets import gather
from substrate import InvalidArgument
from tests.support.command import task


def test_sources(tmp_path):
    (tmp_path / "key.pem").write_bytes(b"\xff\r\n")
    (tmp_path / ".env").write_text(
        '# Keys\r\nA=1\r\n\r\nexport B="two words" # why\r\nC=$A#\r\n', "utf-8-sig"
    )
    files = [f"{tmp_path}/key.pem", f"other={tmp_path}/key.pem"]
    assert gather(["L=a=b"], files, [f"{tmp_path}/.env"]) == {
        "L": b"a=b",
        "key.pem": b"\xff\r\n",
        "other": b"\xff\r\n",
        "A": b"1",
        "B": b"two words",
        "C": b"$A#",
    }


@pytest.mark.parametrize("line", ["hunter2", "B='hunter2"])
def test_a_bad_line_is_named_but_not_quoted(tmp_path, line):
    (tmp_path / ".env").write_text(f"A=1\n\n{line}\n")
    with pytest.raises(InvalidArgument, match=r"\.env:3: write KEY=VALUE") as caught:
        gather([], [], [f"{tmp_path}/.env"])
    assert "hunter2" not in str(caught.value)


def test_rotation_takes_one_command(ax):
    assert ax("create", "secret", "generic", "s", "--from-literal", "k=old-value") == "secret/s created\n"
    assert "--replace" in ax.fails("create", "secret", "s", "--from-literal", "k=lost-value")
    rotate = ("create", "secret", "s", "--from-file", "k=-", "--replace")
    assert ax(*rotate, input="new-value") == "secret/s configured\n"
    assert ax(*rotate, input="new-value") == "secret/s unchanged\n"
    assert "-value" not in ax("get", "secret", "s") + ax("describe", "secret", "s")
    env = [{"name": "K", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}}]
    ax("apply", "-f", "-", input=task("reader", "sh", "-c", "echo $K", env=env))
    assert ax("logs", "-f", "reader") == "new-value\n"
