"""SWE-ReX's requests, each on an event loop of its own, as SWE-agent sends them."""

from asyncio import run

import pytest

from tests.support.packages import installed


def test_sessions_commands_and_files(client, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(installed("swe-rex==1.4.0"))
    from swerex import exceptions
    from swerex.runtime import abstract as rex

    from substrate.adapters.swe_rex import Deployment

    deployment = Deployment(client, env={"GIVEN": "yes"})
    with pytest.raises(exceptions.DeploymentNotStartedError):
        run(deployment.is_alive())
    run(deployment.start())
    runtime = deployment.runtime
    assert run(deployment.is_alive())

    def shell(command, **options):
        return run(runtime.run_in_session(rex.BashAction(command=command, session="My Shell", **options)))

    run(runtime.write_file(rex.WriteFileRequest(path="/root/a b/rc", content="greet() { echo é $1; }\n")))
    opening = rex.CreateBashSessionRequest(session="My Shell", startup_source=["~/a b/rc"])
    run(runtime.create_session(opening))
    with pytest.raises(exceptions.SessionExistsError):
        run(runtime.create_session(opening))
    shell("cd /tmp\nexport KEPT=$GIVEN")
    seen = shell("greet $KEPT; pwd >&2; cat <<EOF\nlast\nEOF\nfalse", check="silent")
    assert (seen.output, seen.exit_code) == ("é yes\n/tmp\nlast\n", 1)
    for failure, command, options in [
        (exceptions.NonZeroExitCodeError, "false", {}),
        (exceptions.BashIncorrectSyntaxError, "KEPT=no\nif", {}),
        (exceptions.CommandTimeoutError, "sleep 600", {"timeout": 0.2}),
        (exceptions.SwerexException, "python3", {"is_interactive_command": True}),
    ]:
        with pytest.raises(failure):
            shell(command, **options)
    run(runtime.run_in_session(rex.BashInterruptAction(session="My Shell")))
    assert shell("echo $KEPT").output == "yes\n"
    assert shell("exit 4", check="silent").exit_code == 4
    with pytest.raises(exceptions.SessionDoesNotExistError):
        shell("true")

    (tmp_path / "file").write_bytes(b"one\r\ntwo\n")
    run(runtime.upload(rex.UploadRequest(source_path=str(tmp_path), target_path="/opt/tools")))
    assert run(runtime.read_file(rex.ReadFileRequest(path="/opt/tools/file"))).content == "one\ntwo\n"
    with pytest.raises(FileNotFoundError):
        run(runtime.read_file(rex.ReadFileRequest(path="/absent")))
    done = run(runtime.execute(rex.Command(command="ls; echo no >&2; exit 2", shell=True, cwd="/opt/tools")))
    assert (done.stdout, done.stderr, done.exit_code) == ("file\n", "no\n", 2)

    deployment.box.delete()
    assert not run(deployment.is_alive())
    run(deployment.stop())
    run(deployment.start())
    run(deployment.stop())
    assert client.actors() == []
