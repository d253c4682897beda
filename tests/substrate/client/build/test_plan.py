"""What Dockerfiles mean, and which are refused, with no cluster."""

import pytest

from substrate import InvalidArgument, InvalidDockerfile
from substrate.client.build import dockerfile, steps
from substrate.client.build.plan import Planner
from substrate.proto import control_pb2 as pb

BASE = pb.ImageConfig(env={"PATH": "/bin", "FROM_BASE": "b"}, cmd=["bash"], cwd="/")
WHOLE = """\
# syntax=docker/dockerfile:1
ARG BASE=debian
FROM --platform=linux/x86_64 ${BASE}:12 AS Build
ARG TARGETARCH
ENV A="one two" B=$FROM_BASE
RUN apt-get update && \\
    # a comment
    apt-get install -y gcc
RUN <<EOF
echo "$A"
EOF
COPY <<-EOF /etc/motd
\tfor $TARGETARCH
\tEOF
FROM scratch
COPY --from=build --chown=1:2 /etc/motd ./
"""


def plan(text, args=None, target=None, base=BASE):
    planner = Planner(dockerfile.parse(text), args or {}, target, "linux/amd64")
    return planner.stages(dict.fromkeys(planner.images, base))


def actions(body):
    return [step.action for step in plan(f"FROM a\n{body}")[-1].steps]


def test_a_whole_file():
    first, last = plan(WHOLE)
    install, script, motd = first.steps
    assert (first.base, last.base) == ("debian:12", "scratch")
    assert (install.line, script.line) == (6, 9)
    assert install.action.command == ("/bin/sh", "-c", "apt-get update &&     apt-get install -y gcc")
    assert install.action.env == {**BASE.env, "A": "one two", "B": "b", "TARGETARCH": "amd64"}
    assert script.action.command[2] == 'echo "$A"\n'
    assert motd.action.sources == (steps.Inline("EOF", "for amd64\n"),)
    assert last.steps[0].action == steps.Copy((steps.Files(0, ("/etc/motd",)),), "/", "1:2")


@pytest.mark.parametrize(
    "saved",
    [
        WHOLE.replace("\n", "\r\n"),
        WHOLE.replace("\n", "\r"),
        "\ufeff" + WHOLE,
        WHOLE.rstrip("\n"),
        WHOLE.replace("a comment", "caf\udce9"),
        WHOLE.replace("RUN", "run").replace("COPY", "Copy").replace("FROM ", "from ").replace(" AS ", " as "),
    ],
    ids=["crlf", "cr", "bom", "unended", "latin-1 comment", "lower case"],
)
def test_however_it_is_saved(saved):
    def meaning(text):
        return [(stage.config, [(s.line, s.action) for s in stage.steps]) for stage in plan(text)]

    assert meaning(saved) == meaning(WHOLE)


def test_arguments_reach_steps_and_not_the_image():
    text = "ARG G=1\nARG H=2\nFROM a AS one\nARG G\nARG L=x$G\nRUN a\n"
    text += "FROM one\nRUN b\nFROM a\nRUN c\nCOPY --from=1 x y"
    one, child, other = plan(text, {"G": "given", "UNDECLARED": "u", "http_proxy": "p"})
    assert one.steps[0].action.env == child.steps[0].action.env == {**BASE.env, "G": "given", "L": "xgiven"}
    assert other.steps[0].action.env == dict(one.config.env) == dict(child.config.env) == dict(BASE.env)
    planner = Planner(dockerfile.parse(text), {"G": "", "TYPO": "", "http_proxy": "p"}, None, "linux/amd64")
    assert (planner.unused_args(), planner.proxies) == (["TYPO"], {"http_proxy": "p"})


def test_one_env_line_sees_only_earlier_lines():
    config = plan("FROM a\nENV A=1\nENV A=2 B=$A\nENV C some ${A:+words} ${NONE:-here}")[0].config
    assert [config.env[name] for name in "ABC"] == ["2", "1", "some words here"]


def test_only_the_stages_that_the_target_needs():
    text = "FROM x AS a\nFROM y AS b\nFROM a AS c\nRUN --mount=from=z,target=/z true\nFROM b"
    assert Planner(dockerfile.parse(text), {}, "C", "linux/amd64").images == {"x": 1, "z": 4}
    assert [stage.index for stage in plan(text)] == [1, 3]
    with pytest.raises(InvalidArgument, match="a, b, c"):
        plan(text, target="d")


@pytest.mark.parametrize(
    ("body", "entrypoint", "cmd"),
    [
        ('ENTRYPOINT ["e"]', ["e"], []),
        ('CMD ["c"]\nENTRYPOINT ["e"]', ["e"], ["c"]),
        ('SHELL ["bash", "-lc"]\nCMD echo $A', [], ["bash", "-lc", "echo $A"]),
        ("CMD []\nEXPOSE 80\nVOLUME /v\nHEALTHCHECK --interval=1s CMD x\nSTOPSIGNAL 9", [], []),
    ],
)
def test_the_command(body, entrypoint, cmd):
    config = plan(f"FROM a\n{body}")[0].config
    assert (config.entrypoint, config.cmd) == (entrypoint, cmd)


def test_a_workdir_is_made_by_the_next_step():
    copy, last = plan("FROM a\nWORKDIR /a\nUSER u\nWORKDIR b\nCOPY x .\nWORKDIR ../c")[0].steps
    assert (copy.folders, copy.action.destination) == ((("/a", ""), ("/a/b", "u")), "/a/b/")
    assert (last.folders, last.action) == ((("/a/c", "u"),), None)


def test_heredocs():
    fed, script, files = actions(
        "RUN cat <<A >a && cat <<'B'\n1\nA\n2\nB\nRUN <<X\n#!/bin/p\nX\n"
        "COPY << A <<'B' /d/\n'$PATH' \\$PATH \\n\nA\n$PATH\nB\n"
    )
    assert fed.command[2] == "cat <<A >a && cat <<'B'\n1\nA\n2\nB"
    assert (script.mounts[0].target,) == script.command and script.mounts[0].source.text == "#!/bin/p\n"
    assert files.sources == (steps.Inline("A", "'/bin' $PATH \\n\n"), steps.Inline("B", "$PATH\n"))


def test_mounts():
    (run,) = actions(
        "WORKDIR /w\nRUN --mount=type=cache,dst=c,uid=5,sharing=locked --mount=type=secret,id=s "
        "--mount=type=secret,id=t,env=T --mount=src=x,target=/b --network=none true"
    )
    assert run.mounts == (
        steps.Mount("/b", steps.Files(None, ("x",))),
        steps.Mount("/run/secrets/s", steps.Secret("s"), "0:0", "400"),
        steps.Mount("/w/c", steps.Cache("/w/c"), "5:0", "755"),
    )
    assert (run.secret_env, run.network) == ({"T": "t"}, False)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("RNU true", "unknown instruction"),
        ("RUN", "needs an argument"),
        ("RUN <<EOF", "unterminated heredoc"),
        pytest.param("RUN echo caf\udce9", "not UTF-8", id="latin-1"),
        ("ONBUILD RUN true", "ONBUILD"),
        ("RUN --mount=type=ssh true", "type=ssh"),
        ("RUN --mount=type=cache,target=/c,from=x true", "'from'"),
        ("RUN --mount=type=cache true", "needs a target"),
        ("RUN --mount=type=cache,target=/c,uid=me true", "numbers"),
        ("RUN --mount=target=/proc/x true", "nothing can be mounted"),
        ("RUN --network=host true", "--network=host"),
        ("RUN --security=insecure true", "--security"),
        ("RUN --device=gpu true", "--device"),
        ("COPY a", "a source and a destination"),
        ("COPY --chmod=99 a b", "not a mode"),
        ("COPY --from=7 a b", "no stage 7"),
        ("COPY --from=$NONE a b", "is empty"),
        ("COPY https://example.com/a b", "use ADD"),
        ("ADD https://example.com/a.git b", "git clone"),
        ("ADD --checksum=md5:1 https://example.com/a b", "sha256"),
        ("ENV A", "two arguments"),
        ("ENV A=${B", "missing '}'"),
        ('ENV A="${NONE:?give it}"', "give it"),
        ("SHELL bash", "JSON"),
        ("FROM a b", "FROM IMAGE AS NAME"),
        ("FROM a AS first", "already a stage"),
        ("FROM $NONE", "is empty"),
        ("FROM --platform=linux/arm64 a", "linux/amd64"),
        ("FROM --platform=windows/amd64 a", "linux/amd64"),
    ],
)
def test_refusals_name_the_line(line, cause):
    with pytest.raises(InvalidDockerfile, match=f"^Dockerfile:4: .*{cause}") as caught:
        plan(f"FROM a AS first\nRUN one \\\n two\n{line}\n")
    assert caught.value.line == 4


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("# nothing", "no FROM"),
        ("RUN a\nFROM a", ":1: RUN comes before"),
        ("FROM a AS x\nCOPY --from=x a b", ":1: .* its own files"),
        pytest.param("FROM a".encode("utf-16").decode(errors="surrogateescape"), "not UTF-8", id="utf-16"),
    ],
)
def test_files_that_are_refused(text, cause):
    with pytest.raises(InvalidDockerfile, match=cause):
        plan(text)


def test_a_base_with_triggers_is_refused():
    with pytest.raises(InvalidDockerfile, match=":1: a has ONBUILD"):
        plan("FROM a", base=pb.ImageConfig(on_build=["RUN x"]))
