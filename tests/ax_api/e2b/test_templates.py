"""Templates, through the official package."""

import httpx
import pytest

from ax_api.e2b import api_keys
from ax_api.e2b.templates.recipe import Recipe, Step
from substrate import InvalidArgument
from substrate.client.build import dockerfile
from substrate.client.build.plan import Planner
from substrate.proto import control_pb2 as pb

IMAGE = "ax.internal/default"


def test_a_template_is_built_used_tagged_and_deleted(e2b_env, client, tmp_path):
    e2b = e2b_env
    (tmp_path / "site").mkdir()
    (tmp_path / "site/page").write_text("copied")
    template = (
        e2b.Template(file_context_path=tmp_path)
        .from_image(IMAGE)
        .set_envs({"PRIVATE": "two\nlines", "PATH": "/opt/bin:$PATH"})
        .set_workdir("/srv/my app")
        .copy("site", "public", mode=0o750)
        .run_cmd('echo "$PRIVATE ${PATH%%:*} $(id -un)" | tee made')
        .set_start_cmd("echo $PRIVATE > /tmp/started; exec sleep 9999", e2b.wait_for_file("/tmp/started"))
    )
    lines = []
    options = {"memory_mb": 512, "on_build_logs": lambda entry: lines.append(entry.message)}
    built = e2b.Template.build(template, "Site", tags=["default", "v1"], **options)
    assert "lines /opt/bin user" in lines and client.actors() == []

    with e2b.Sandbox.create(f"site:{built.build_id}") as sandbox:
        look = "echo $(id -un) $PWD ${PRIVATE-unset} $(cat public/page /tmp/started) $(pgrep -c sleep)"
        assert sandbox.commands.run(look).stdout == "user /srv/my app unset copiedtwo lines 1\n"
        assert sandbox.commands.run("stat -c '%U %a' public/page").stdout == "user 750\n"
        assert sandbox.get_info().memory_mb == 512

    assert e2b.Template.exists("site") and e2b.Template.exists("site:v1")
    assert not e2b.Template.exists("site:v2")
    assert e2b.Template.assign_tags("site:v1", "stable").build_id == built.build_id
    e2b.Template.remove_tags("site", "v1")
    assert {tag.tag for tag in e2b.Template.get_tags("site")} == {"default", "stable"}
    assert [each.template_id for each in e2b.Template.list().next_items()] == ["site"]
    assert e2b.Template.get_info("site").default_build.memory_mb == 512
    assert [each.tags for each in e2b.Template.list_builds("site").next_items()] == [["default", "stable"]]

    e2b.Template.build(e2b.Template().from_template("site").set_user("guest"), "child")
    with e2b.Sandbox.create("child") as sandbox:
        assert sandbox.commands.run("echo $(id -un) $PWD; ! pgrep sleep").stdout == "guest /srv/my app\n"

    assert e2b.Template.delete("site") and e2b.Template.delete("child") and not e2b.Template.delete("site")
    assert client.images() == client.templates() == []


async def test_a_failed_build_says_which_step_and_why(e2b_env, client):
    e2b = e2b_env
    template = e2b.AsyncTemplate().from_dockerfile(f"FROM {IMAGE}\nRUN echo the $((6 * 7)) cause; exit 7")
    with pytest.raises(e2b.BuildException, match=r"(?s)step 3 failed: exit code 7.*the 42 cause"):
        await e2b.AsyncTemplate.build(template, "broken")
    with pytest.raises(e2b.BuildException, match="does not support a registry's login"):
        await e2b.AsyncTemplate.build(e2b.AsyncTemplate().from_image(IMAGE, "name", "password"), "private")
    with pytest.raises(e2b.BuildException, match="does not exist"):
        await e2b.AsyncTemplate.build(e2b.AsyncTemplate().from_template("absent"), "orphan")
    assert client.images() == client.actors() == []


def test_uploads_and_builds_belong_to_their_atespace(e2b_env, cluster, client):
    config, files = e2b_env.ConnectionConfig(), f"/templates/t/files/{'a' * 64}"
    other = {"X-API-Key": api_keys.encode(f"{client.atespace}-b", cluster.endpoint.token)}
    with httpx.Client(base_url=config.api_url, headers={"X-API-Key": config.api_key}, trust_env=False) as api:
        url = api.get(files).json()["url"]
        assert httpx.put(url[:-4] + "AAAA", content=b"x", trust_env=False).status_code == 401
        httpx.put(url, content=b"x", trust_env=False).raise_for_status()
        assert api.get(files).json()["present"] and not api.get(files, headers=other).json()["present"]
        build = api.post("/v3/templates", json={"name": "t"}).json()["buildID"]
        assert api.get(f"/templates/t/builds/{build}/status").json()["status"] == "waiting"
        assert api.get(f"/templates/t/builds/{build}/status", headers=other).status_code == 404
        early = api.post("/sandboxes", json={"templateID": f"t:{build}"})
        assert early.status_code == 404 and "does not exist" in early.json()["message"]


@pytest.mark.parametrize("text", ["a b ", '"a" \\', "it's <<END", "#a$", "[é]"])
def test_text_stays_text_in_the_dockerfile(text):
    recipe = Recipe("image", {})
    recipe.add(1, Step("WORKDIR", [f"/{text}"]))
    recipe.add(2, Step("COPY", [text, "to/"], "a" * 64))
    planner = Planner(dockerfile.parse(recipe.finish({"label": text})), {}, None, "linux/amd64")
    stage = planner.stages(dict.fromkeys(planner.images, pb.ImageConfig()))[-1]
    copy = stage.steps[0].action
    assert (copy.sources[0].patterns, copy.destination) == ((f"/files/{text}",), f"/{text}/to/")
    assert stage.config.labels["label"] == text and recipe.step_at(stage.steps[0].line) == "2"


@pytest.mark.parametrize(
    "step",
    [
        Step("WORKDIR", ["/a\nRUN b"]),
        Step("USER", ["a\nRUN b"]),
        Step("COPY", ["a", "b"], "../../etc/passwd"),
        Step("COPY", ["a", "b", "a --from=x"], "a" * 64),
        Step("EXPOSE", ["80"]),
    ],
)
def test_steps_that_are_refused(step):
    with pytest.raises(InvalidArgument):
        Recipe("image", {}).add(1, step)
