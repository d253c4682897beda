"""Builds on a real cluster."""

import asyncio
import hashlib
import io
import signal
import subprocess
import sys
import time

import pytest

import substrate
from bench.file_server import file_server
from substrate.client.build import sandbox
from tests.support.registry import tar_of

BASE = "FROM ax.internal/default\n"


def build(client, folder, text, tag="app", **options):
    """The reference, and what the build printed."""
    output = bytearray()
    reference = client.build(folder, tag, dockerfile=io.StringIO(text), on_output=output.extend, **options)
    return reference, output.decode()


def run(client, image, script):
    with client.create(image=image) as box:
        done = box.exec(["sh", "-c", script])
    assert done.exit_code == 0, done
    return done.stdout.decode().splitlines()


STAGES = """\
FROM ax.internal/default AS make
ARG WORD=unset
WORKDIR /tmp/out
RUN <<END
#!/usr/bin/python3
import os
open("word", "w").write(os.environ["WORD"] + "\\n")
os.link("word", "again")
for name in os.listdir():
    os.chown(name, 7, 8)
print("made", "it")
END

FROM ax.internal/default
SHELL ["/bin/bash", "-ec"]
RUN echo app:x:1000:1001::/home/app:/bin/sh >> /etc/passwd; rm /usr/bin/patch; mkdir -p /etc/ax; >/etc/ax/own
COPY --from=make /tmp/out /opt/made
ENV GREETING="hello there"
USER app
WORKDIR /workspace/app
ADD --chown=app --chmod=u=rwX,go= data.tar notes ./
RUN [[ $(id -u):$HOME:$(cat inside) == 1000:/home/app:packed ]]; touch mine
"""


def test_stages_users_and_the_cache(cluster, client, tmp_path):
    (tmp_path / "data.tar").write_bytes(tar_of({"inside": b"packed"}))
    (tmp_path / "notes").write_text("first\n")
    (tmp_path / "Dockerfile").write_bytes(STAGES.replace("\n", "\r\n").encode("utf-8-sig"))
    command = ("build", "-a", client.atespace, "-t", "app:v1", "-t", "also", "--build-arg=WORD", tmp_path)
    done = cluster.ax(*command, env={"WORD": "given"})
    assert done.stdout == "ax.internal/app:v1\n" and "made it\n" in done.stderr
    look = """echo $GREETING ${WORD-none} $(id -un) $PWD; cat notes /opt/made/word; ls -A / | grep '^.ax.'
        stat -c '%n %u:%g %a %h' notes mine /opt/made/again; test ! -e /usr/bin/patch -a -e /etc/ax/own"""
    assert run(client, "ax.internal/app:v1", look) == [
        *("hello there none app /workspace/app", "first", "given"),
        *("notes 1000:1001 600 1", "mine 1000:1001 644 1", "/opt/made/again 7:8 644 2"),
    ]

    digest = client.image("also").digest
    _, output = build(client, tmp_path, STAGES, "app:v1", args={"WORD": "given"})
    assert output.count("Cached") == 5 and client.image("app:v1").digest == digest
    (tmp_path / "notes").write_text("other\n")
    _, output = build(client, tmp_path, STAGES, args={"WORD": "given"})
    assert output.count("Cached") == 3 and output.count("Done") == 2
    assert client.actors() == []


def test_a_whole_root_is_copied_without_what_the_sandbox_mounts(client, tmp_path):
    text = """FROM scratch AS small
WORKDIR /gone
COPY <<END /dev-notes
kept
END
RUN ["/.ax/bin/python3", "-c", "import os; os.rmdir('/gone')"]
RUN ["/.ax/bin/python3", "-c", "open('back', 'w')"]
FROM ax.internal/default
RUN --mount=from=small,target=/small cd /small; echo has: $(ls -d .ax dev* gone/* proc sys 2>/dev/null)
"""
    assert "has: dev-notes gone/back\n" in build(client, tmp_path, text)[1]


MOUNTS = f"""{BASE}ARG ROUND
RUN --mount=type=secret,id=key --mount=type=secret,id=key,env=KEY --mount=type=secret,id=absent \\
    --mount=type=secret,id=key,target=/etc/ssl/key --mount=type=cache,target=/etc/ssl \\
    --mount=source=bound,target=/new/place/bound \\
    test "$(cat /run/secrets/key /etc/ssl/key)" = "$KEY$KEY" && test ! -e /run/secrets/absent && \\
    echo "$ROUND" >> /etc/ssl/rounds && \\
    echo seen: $(ls /etc/ssl) $(cat /etc/ssl/rounds /new/place/bound) ${{#KEY}}
"""


def test_mounts_and_arguments_leave_nothing_in_the_image(cluster, client, tmp_path):
    (tmp_path / "bound").write_text("from the context")
    _, output = build(client, tmp_path, MOUNTS, args={"ROUND": "arg-one"}, secrets={"key": "hush-hush"})
    assert "seen: key rounds arg-one from the context 9\n" in output
    image, output = build(client, tmp_path, MOUNTS, args={"ROUND": "arg-two"}, secrets={"key": b"hush"})
    assert "seen: key rounds arg-one arg-two from the context 4\n" in output
    look = "ls /etc/ssl; test ! -e /new -a ! -e /run/secrets && ! env | grep -e hush -e arg-"
    assert run(client, image, look) == ["cert.pem", "certs"]
    assert "arg-" not in str(client.image("app")) and "hush" not in str(client.image("app"))

    atespace = f"{client.atespace}-b"
    token = cluster.ax("token", "create", "builder", "-a", atespace).stdout.strip()
    with substrate.connect(cluster.endpoint.server, token=token, atespace=atespace) as other:
        _, output = build(other, tmp_path, MOUNTS, args={"ROUND": "arg-two"}, secrets={"key": "x"})
        assert "seen: key rounds arg-two from the context 1\n" in output
        with pytest.raises(substrate.ImageError, match="Dockerfile:1: "):
            build(other, tmp_path, f"FROM {client.image('app').reference}")


def test_steps_and_downloads_follow_the_egress_rules(client, tmp_path):
    (tmp_path / "file.tar").write_bytes(content := tar_of({"inside": b"1"}))
    with file_server(tmp_path) as address:
        careless = f"{BASE}RUN curl -sf -o /got http://{address}/file.tar; true\n"
        assert "was refused" in build(client, tmp_path, careless)[1]
        text = f"{careless}ADD http://{address}/file.tar /opt/\n"
        with pytest.raises(substrate.BuildFailed, match=r"(?s)^Dockerfile:3: .*--egress host\.ax\.internal"):
            build(client, tmp_path, text)
        image, _ = build(client, tmp_path, text, egress=[address])
        assert run(client, image, "cmp /got /opt/file.tar && stat -c %a /opt/file.tar") == ["600"]

        (tmp_path / "file.tar").write_bytes(b"changed")
        pinned = f"ADD --checksum=sha256:{hashlib.sha256(content).hexdigest()} http://{address}/file.tar /"
        with pytest.raises(substrate.BuildFailed, match="the download's checksum is"):
            build(client, tmp_path, BASE + pinned, egress=[address])
        with pytest.raises(substrate.BuildFailed, match="exit code"):
            build(client, tmp_path, f"{BASE}RUN --network=none curl -sf http://{address}/", egress=[address])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("COPY absent /", "absent does not exist"),
        ("RUN --mount=type=secret,id=k,required true", "the secret k is required"),
        ("RUN --mount=type=ssh true", "not supported"),
    ],
)
def test_a_refusal_comes_before_any_step(client, tmp_path, line, cause):
    output, file = bytearray(), io.StringIO(f"{BASE}RUN true\n{line}")
    with pytest.raises(substrate.InvalidDockerfile, match=f"^Dockerfile:3: .*{cause}"):
        client.build(tmp_path, "app", dockerfile=file, on_output=output.extend)
    assert b"RUN true" not in output


def test_a_failed_step_names_its_line_and_leaves_nothing(cluster, client, tmp_path):
    arguments = ("build", "-a", client.atespace, "-t", "app", "-f", "-", "--secret", "id=k,env=K", tmp_path)
    text = f"{BASE}\nRUN --mount=type=secret,id=k exit $(cat /run/secrets/k)"
    done = cluster.ax(*arguments, input=text, env={"K": "3"}, check=False)
    assert done.returncode == 1 and "Dockerfile:3: RUN" in done.stderr and "exit code 3" in done.stderr
    assert client.actors() == client.images() == []


WAITS = f"{BASE}RUN echo began | tr b B; sleep 600"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_command_leaves_no_sandbox(cluster, client, tmp_path, number):
    (tmp_path / "Dockerfile").write_text(WAITS)
    command = [sys.executable, "-P", "-m", "ax_api", "build", "-a", client.atespace, "-t", "app", tmp_path]
    with subprocess.Popen(command, env=cluster.environ, stderr=subprocess.PIPE, text=True) as process:
        assert "Began\n" in iter(process.stderr.readline, "")
        process.send_signal(number)
        assert process.wait() == 128 + number
    assert client.actors() == []


async def test_a_step_renews_its_sandbox_until_it_is_cancelled(cluster, client, tmp_path, monkeypatch):
    """The short life is what removes the sandbox of a build that was killed."""
    monkeypatch.setattr(sandbox, "RENEW_SECONDS", 0.05)
    began, endpoint = asyncio.Event(), cluster.endpoint

    def watch(data):
        if b"Began" in data:
            began.set()

    async with substrate.aio.connect(endpoint.server, token=endpoint.token, atespace=client.atespace) as own:
        building = own.build(tmp_path, "app", dockerfile=io.StringIO(WAITS), on_output=watch)
        building = asyncio.create_task(building)
        await began.wait()
        (box,) = await own.actors()
        first = (await box.info()).expires_at
        assert first <= time.time() + sandbox.TTL_SECONDS
        while (await box.info()).expires_at <= first:
            await asyncio.sleep(0.02)
        building.cancel()
        await asyncio.wait([building])
        assert await own.actors() == []
