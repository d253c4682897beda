"""The official clients and a real coding agent, in a sandbox, against fake providers."""

import asyncio
import json
import tarfile
import threading

import psutil

from ax_api.demo.agents import PACKAGES, python_packages, run_agents
from snapshot import Snapshots
from substrate.cluster.home import read_key
from substrate.model.providers import PLACEHOLDER_KEY
from substrate.provision.cache import build_once
from substrate.storage.backend import Backend
from tests.substrate.proxy.outbound.rig import PATIENCE, output, python
from tests.support.models import KEY, Answer, FakeProvider, commands_then
from tests.support.programs import eventually

CLIENTS = """
import json, os, sys
import anthropic, openai
from google import genai

claude, gpt, gemini = anthropic.Anthropic(max_retries=0), openai.OpenAI(max_retries=0), genai.Client()
def ask(text):
    chat = {"messages": [{"role": "user", "content": text}]}
    a = chat | {"model": os.environ["ANTHROPIC_MODEL"], "max_tokens": 7}
    o = {"model": os.environ["OPENAI_MODEL"]}
    chunks = lambda: gpt.chat.completions.create(**o, **chat, stream=True)
    g = {"model": os.environ["GEMINI_MODEL"], "contents": text}
    def claude_streams():
        with claude.beta.messages.stream(**a, betas=["some-beta"]) as stream:
            return stream.get_final_text()
    for call in (
        lambda: claude.messages.create(**a).content[0].text,
        claude_streams,
        lambda: gpt.chat.completions.create(**o, **chat).choices[0].message.content,
        lambda: "".join(c.choices[0].delta.content or "" for c in chunks()),
        lambda: gpt.responses.create(**o, input=text).output_text,
        lambda: "".join(getattr(e, "delta", "") for e in gpt.responses.create(**o, input=text, stream=True)),
        lambda: gemini.models.generate_content(**g).text,
        lambda: "".join(chunk.text for chunk in gemini.models.generate_content_stream(**g)),
    ):
        try:
            yield call()
        except (anthropic.APIStatusError, openai.APIStatusError) as error:
            message = error.body.get("error", error.body)["message"]
            yield [error.status_code, message, error.response.headers.get("retry-after")]
        except genai.errors.APIError as error:
            yield [error.code, error.message, error.response.headers.get("retry-after")]

for text in ("busy", "hello", "hello"):
    print(json.dumps(list(ask(text))))
print(claude.messages.count_tokens(model="m", messages=[]).input_tokens, end=" ")
print(gemini.models.count_tokens(model="m", contents="x").total_tokens)
"""
MINI_SWE_AGENT = "mini-swe-agent"
ASK = """curl -sS -N -d "$0" $ANTHROPIC_BASE_URL/v1/messages"""


def install(actor, *requirements):
    output(actor, "tar", "-x", "--no-same-owner", stdin=python_packages(*requirements).read_bytes())


def install_mini_swe_agent(actor):
    """Without the libraries behind its benchmark runner and its inspector, which are most of its size."""
    unused = ("pyarrow", "pandas", "numpy", "datasets", "botocore", "boto3", "textual", "hf_xet")
    unused += ("litellm/proxy/_experimental/out",)

    whole = python_packages(MINI_SWE_AGENT)

    def repack(draft):
        with tarfile.open(whole) as source, tarfile.open(draft / "packages.tar", "w") as kept:
            for member in source:
                if not member.name.removeprefix("packages/").startswith(unused):
                    kept.addfile(member, source.extractfile(member))

    folder = build_once(whole.parent.with_name(f"{MINI_SWE_AGENT}-pruned"), repack)
    with (folder / "packages.tar").open("rb") as archive:
        output(actor, "tar", "-x", "--no-same-owner", stdin=archive)


def ask(actor, **body):
    return json.loads(output(actor, "sh", "-c", ASK, json.dumps(body)))


def tokens(actor):
    usage = actor.info().usage
    return usage.prompt_tokens, usage.completion_tokens


def test_the_official_clients_get_replies_errors_and_the_budgets_end(rig):
    def script(call):
        if "busy" in json.dumps(call.body):
            return Answer("Slow down.", status=429, headers={"retry-after": "17"})
        return Answer("Hello there, agent.")

    with FakeProvider(script, KEY) as server:
        models = rig.models(server, "anthropic", "openai", "google", parameters_json='{"maxTokens": 99.0}')
        actor = rig.create(access={"models": models, "max_tokens": 8 * 15}, env={"PYTHONPATH": PACKAGES})
        install(actor, "anthropic", "openai", "google-genai")
        *rounds, counts = python(actor, CLIENTS).splitlines()
    assert list(map(json.loads, rounds)) == [
        [[429, "Slow down.", "17"]] * 8,
        ["Hello there, agent."] * 8,
        [[403, "the token budget is used up: 120 of 120 tokens", None]] * 8,
    ]
    assert counts == "10 10" and tokens(actor) == (80, 40) and len(server.calls) == 18
    plain, beta, chat, *_, generate = server.calls[:8]
    assert (plain.body["model"], plain.body["max_tokens"], chat.body["max_tokens"]) == ("fake-llm", 7, 99)
    assert beta.headers["anthropic-beta"] == "some-beta"
    assert generate.body["generationConfig"]["maxOutputTokens"] == 99
    assert PLACEHOLDER_KEY not in repr(server.calls)


def test_a_stream_passes_as_it_arrives_and_survives_a_move(rig):
    may_finish = threading.Event()
    answer = Answer("first second", before_word=lambda index: index and may_finish.wait(PATIENCE))
    with FakeProvider(lambda _: answer, KEY) as server:
        access = {"models": rig.models(server, "anthropic")}
        actor = rig.create(command=["sh", "-c", ASK, '{"stream": true}'], job=True, access=access)
        actor.resume()
        eventually(lambda: b"first" in actor.logs())
        rig.move(actor)
        may_finish.set()
        eventually(lambda: actor.info().exit_code == 0)
    assert actor.logs().count(b"text_delta") == 2 and b"message_stop" in actor.logs()
    assert tokens(actor) == (10, 5) and len(server.calls) == 1


def test_hanging_up_does_not_make_a_call_free(rig):
    gone = threading.Event()

    def script(call):
        if not call.body.get("stream"):
            gone.wait(PATIENCE)
        return Answer("x" * 400 + " never", before_word=lambda index: index and server.closing.wait(PATIENCE))

    with FakeProvider(script, KEY) as server:
        actor = rig.create(access={"models": rig.models(server, "anthropic")})
        caller = actor.start(["sh", "-c", ASK, "{}"])
        eventually(lambda: server.calls)
        caller.signal(9)
        caller.wait()
        gone.set()
        eventually(lambda: tokens(actor) == (10, 5))
        actor.start(["sh", "-c", f"{ASK} > reply", '{"stream": true}'])
        eventually(lambda: actor.exec(["grep", "-q", "xxx", "reply"]).exit_code == 0)
        actor.rollback(actor.checkpoint())
        eventually(lambda: tokens(actor) == (20, 105))


def test_forks_share_a_budget_and_concurrent_calls_cannot_outrun_it(rig):
    with FakeProvider(lambda _: Answer(delay=0.2), KEY) as server:
        parent = rig.create(access={"models": rig.models(server, "anthropic"), "max_tokens": 45})
        (fork,) = parent.fork(1)
        replies = output(parent, "sh", "-c", f"for n in $(seq 8); do {ASK} & done; wait", '{"max_tokens": 5}')
        assert (replies.count("Hello."), replies.count("permission_error"), len(server.calls)) == (3, 5, 3)
        parent.delete()
        assert "budget" in ask(fork)["error"]["message"]
        rig.grant(fork, models=rig.models(server, "anthropic"), max_tokens=55)
        assert "10 of 55 tokens left, and this call needs 11" in ask(fork, text="x" * 99)["error"]["message"]
        rig.grant(fork, models=rig.models(server, "anthropic"), max_tokens=60)
        assert [ask(fork, max_tokens=999)["type"] for _ in range(2)] == ["message", "error"]
        assert server.calls[-1].body["max_tokens"] == 5


def test_a_call_with_no_limit_gets_one_that_its_model_accepts(rig):
    def script(call):
        return Answer(status=400 if call.body["max_tokens"] > 16_384 else 200)

    with FakeProvider(script, KEY) as server:
        server.count = lambda _: Answer(status=404)
        actor = rig.create(access={"models": rig.models(server, "openai"), "max_tokens": 50_000})
        assert "Hello." in output(actor, "sh", "-c", "curl -sS -d {} $OPENAI_BASE_URL/chat/completions")
    size = len('{"model":"fake-llm"}')
    assert [call.body["max_tokens"] for call in server.calls] == [50_000 - size, 32_768, 16_384]
    assert tokens(actor) == (10, 5)


def test_a_large_budget_limits_every_reply_and_refuses_tools_that_the_provider_runs(rig):
    def script(call):
        return Answer(status=400 if call.body["max_tokens"] > 32_768 else 200)

    def chat(body):
        return output(actor, "sh", "-c", 'curl -sS -d "$0" $OPENAI_BASE_URL/chat/completions', body)

    with FakeProvider(script, KEY) as server:
        actor = rig.create(access={"models": rig.models(server, "openai"), "max_tokens": 10**9})
        assert "Hello." in chat("{}") and "Hello." in chat("{}")
        assert "cannot cover this call: `web_search_options`" in chat('{"web_search_options": {}}')
    assert [call.body["max_tokens"] for call in server.calls] == [128_000, 65_536, 32_768, 32_768]


def test_a_long_prompt_that_left_little_room_does_not_cut_later_replies_short(rig):
    def script(call):
        room = 2000 if len(call.body["messages"][0]["content"]) > 1000 else 40_000
        return Answer(status=400 if call.body["max_tokens"] > room else 200)

    with FakeProvider(script, KEY) as server:
        actor = rig.create(access={"models": rig.models(server, "openai"), "max_tokens": 10**9})
        for prompt in ("x" * 5000, "x"):
            body = json.dumps({"messages": [{"role": "user", "content": prompt}]})
            assert "Hello." in output(
                actor, "sh", "-c", 'curl -sS -d "$0" $OPENAI_BASE_URL/chat/completions', body
            )
    assert server.calls[-1].body["max_tokens"] == 32_768


def test_a_stream_that_may_hide_reasoning_is_read_to_its_count_or_costs_its_reservation(rig):
    chat = """curl -sS -N -d '{"stream": true, "max_tokens": 900}' $OPENAI_BASE_URL/chat/completions"""
    gone = threading.Event()

    def before_word(index):
        if index and gone.wait(PATIENCE) and len(server.calls) == 2:
            raise ConnectionError

    with FakeProvider(
        lambda _: Answer("one two", completion_tokens=500, before_word=before_word), KEY
    ) as server:
        actor = rig.create(access={"models": rig.models(server, "openai"), "max_tokens": 1420})
        actor.start(["sh", "-c", f"{chat} > reply"])
        eventually(lambda: actor.exec(["grep", "-q", "one", "reply"]).exit_code == 0)
        actor.rollback(actor.checkpoint())
        gone.set()
        eventually(lambda: tokens(actor) == (10, 500))
        assert actor.exec(["sh", "-c", chat]).exit_code
        assert "used up: 1420 of 1420" in output(actor, "sh", "-c", chat)


def test_a_call_that_gave_up_waiting_for_the_budget_is_not_sent(rig):
    may_answer = threading.Event()
    with FakeProvider(lambda _: may_answer.wait(PATIENCE) and Answer(), KEY) as server:
        actor = rig.create(access={"models": rig.models(server, "anthropic"), "max_tokens": 1000})
        first = actor.start(["sh", "-c", ASK, "{}"])
        eventually(lambda: server.calls)
        assert actor.exec(["sh", "-c", f"timeout 2 {ASK}", "{}"]).exit_code == 124
        may_answer.set()
        assert first.wait().exit_code == 0 and ask(actor)["type"] == "message"
        assert len(server.calls) == 2


def test_variables_and_what_goes_wrong_with_a_model(cluster, rig):
    with FakeProvider(key=KEY) as server:
        (first,) = rig.models(server, "anthropic")
        models = [
            first,
            first | {"name": "second", "model": "other"},
            first | {"name": "keyless", "secret": {"name": "absent", "key": "key"}},
            first | {"name": "inward", "base_url": f"http://{cluster.addresses['metrics']}"},
        ]
        actor = rig.create(access={"models": models}, env={"ANTHROPIC_MODEL": "mine"})
        shown = output(actor, "sh", "-c", "echo $ANTHROPIC_MODEL $AX_MODEL $AX_MODEL_NAME $OPENAI_API_KEY")
        assert shown.split() == ["mine", "fake-llm", "my-anthropic"]
        for path, expected in (
            ("second/v1/messages", '"model": "other"'),
            ("second/v1/files", "not POST /v1/files"),
            ("keyless/v1/messages", 'absent\\" not found'),
            ("inward/v1/messages", "own ports are never reachable"),
            ("unknown/v1/messages", "has no Model"),
        ):
            assert expected in output(actor, "sh", "-c", f"curl -sS -d {{}} $AX_MODELS_URL/{path}")
        assert [each.count for each in actor.info().usage.refusals] == [1]
        # A Model opens nothing else on its host.
        assert actor.exec(["curl", "-sS", server.url]).exit_code
    assert ask(actor)["error"]["type"] == "api_error"


def test_a_key_rotates_with_no_restart_and_is_nowhere_in_the_sandbox(cluster, rig, tmp_path):
    with FakeProvider(key=KEY) as server:
        actor = rig.create(access={"models": rig.models(server, "anthropic")})
        assert ask(actor)["type"] == "message"
        server.key = f"{KEY}-rotated"
        assert ask(actor)["error"]["message"] == "invalid API key"
        rig.client.put_secret("model", {"key": server.key})
        assert ask(actor)["type"] == "message"
    output(actor, "sh", "-c", "env > kept; cat /proc/[0-9]*/environ >> kept; cp kept /tmp")
    assert actor.info().incarnation == 1
    ram, files = asyncio.run(decrypted(cluster, actor.checkpoint(), tmp_path))
    for place in (ram, files):
        assert PLACEHOLDER_KEY.encode() in place and KEY.encode() not in place
    for file in (*(cluster.home / "logs").rglob("*.log"), *(cluster.home / "redis").rglob("*.aof")):
        assert KEY.encode() not in file.read_bytes()


async def decrypted(cluster, snapshot, scratch):
    """The RAM image and the files of a snapshot, read back from the store."""
    children = psutil.Process(cluster.process.pid).children(recursive=True)
    redis = next(child for child in children if child.name() == "redis-server")
    path = next(each.laddr for each in redis.net_connections("unix") if each.laddr)
    client, repository = await Backend(
        f"unix://{path}", str(cluster.home / "store"), read_key(cluster.home / "key")
    ).open()
    checkout = await Snapshots(repository, scratch, 1 << 30, "test").checkout(snapshot, shared=False)
    layer = checkout.layers["/workspace"]
    found = [
        b"".join(file.read_bytes() for folder in folders for file in folder.rglob("*") if file.is_file())
        for folders in ([checkout.ram_dir], [*layer.lowers, layer.upper])
    ]
    await checkout.close(keep=False)
    await client.aclose()
    return found


def test_mini_swe_agent_completes_a_task_while_being_parked(rig):
    steps = commands_then(
        "cat sum.py",
        "sed -i 's/-/+/' sum.py && python3 sum.py > result",
        "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT",
        tool="bash",
    )

    def script(call):
        rig.park(actor)
        return steps(call)

    env = {
        "PYTHONPATH": PACKAGES,
        "MSWEA_CONFIGURED": "true",
        "MSWEA_COST_TRACKING": "ignore_errors",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    }
    with FakeProvider(script, KEY) as server:
        actor = rig.create(access={"models": rig.models(server, "anthropic")}, env=env)
        install_mini_swe_agent(actor)
        actor.write_file("sum.py", "print(40 - 2)\n")
        command = (
            "python3 -m minisweagent -m anthropic/$ANTHROPIC_MODEL -t 'Fix sum.py' --yolo --exit-immediately"
        )
        output(actor, "sh", "-c", command, parkable=True)
    assert actor.read_file("result") == b"42\n"
    assert [call.turn for call in server.calls] == [0, 1, 2] and "40 - 2" in json.dumps(server.calls[1].body)
    assert sum(event.detail.startswith("poke") for event in actor.events()) == 3


def test_more_agents_than_slots_finish_with_the_right_transcripts(cluster, client):
    outcome = run_agents(cluster.endpoint, python_packages("anthropic"), 6, 2, 3, atespace=client.atespace)
    assert (outcome.wrong, outcome.calls, outcome.tokens) == ([], 12, 180)
    assert outcome.suspends > 6
    cluster.ax("delete", "tasks", "--all", "-a", client.atespace)
