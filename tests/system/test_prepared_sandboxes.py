"""Templates that are saved from a sandbox, and changing an actor's time to live."""

import time

import pytest

import substrate


def test_a_saved_template_has_the_files_and_processes_and_outlives_its_source(client):
    box = client.create(env={"MODE": "test"}, labels={"role": "source"})
    box.write_file("kept", "on disk")
    box.shell().run("WORD=remembered; echo root > /etc/mark")
    box.save_template("ready", labels={"role": "clone"}, ttl="1h")
    with pytest.raises(substrate.AlreadyExists):
        box.save_template("ready")
    box.shell().run("WORD=later")
    first = client.create(template="ready", env={"MODE": "test"})
    box.save_template("ready", replace=True)
    box.delete()
    second = client.create(template="ready")
    for changed in ({"env": {"MODE": "other"}}, {"command": ["true"]}):
        with pytest.raises(substrate.InvalidArgument, match=f"its {next(iter(changed))} cannot be changed"):
            client.create(template="ready", **changed)
    client.delete_template("ready")

    script = "echo $WORD $MODE $(cat kept /etc/mark)"
    assert first.shell().run(script).stdout == b"remembered test on diskroot\n"
    assert second.shell().run(script).stdout == b"later test on diskroot\n"
    assert first.info().labels == {"role": "clone"} and first.info().expires_at
    assert second.info().labels == {} and second.info().expires_at is None


def test_a_time_to_live_can_be_extended_removed_and_shortened(client):
    box = client.create(ttl="1h")
    before = time.time()
    assert before + 7200 <= box.set_ttl("2h").expires_at <= time.time() + 7200
    assert box.set_ttl(None).expires_at is None
    for wrong in (0, -1, "soon", float("nan")):
        with pytest.raises(substrate.InvalidArgument):
            box.set_ttl(wrong)
    assert box.info().tier == "new"
    client.create().set_ttl(0.2)
    while client.actors() != [box]:
        time.sleep(0.05)
