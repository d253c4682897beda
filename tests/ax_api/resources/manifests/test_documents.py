import json
import re
import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ax_api.proto import ax_pb2 as ax
from ax_api.resources.manifests import ManifestError, decode
from ax_api.resources.manifests.nodes import MAX_BYTES
from ax_api.resources.render import format_list, format_one

TASK = """\
apiVersion: ax.io/v1alpha1
kind: Task
metadata:
  name: one
spec:
  command:
    - sh
    - |
      echo é 😀
      exit
"""
AS_JSON = {"kind": "Task", "metadata": {"name": "one"}, "spec": {"command": ["sh", "echo é 😀\nexit\n"]}}


def resources(text, atespace=""):
    data = text if isinstance(text, bytes) else text.encode()
    return [document.resource for document in decode(data, "m.yaml", atespace)]


def manifest(kind, body):
    """The body starts on line 4."""
    return f"kind: {kind}\nmetadata: {{name: one}}\nspec:\n{textwrap.indent(body, '  ')}\n"


def spec(kind, body):
    return resources(manifest(kind, body))[0].spec


def refusal(text):
    with pytest.raises(ManifestError) as caught:
        resources(text)
    return str(caught.value)


@pytest.mark.parametrize(
    "saved",
    [
        TASK.replace("\n", "\r\n"),
        TASK.encode("utf-8-sig"),
        TASK.replace("\n", "\r\n").encode("utf-16"),
        f"# Title\n---\n---\n# Nothing\n---\n{TASK}...\n---\n",
        TASK.replace("name: one", "name:\tone \t# The name"),
        TASK.replace("kind: Task", "kind: task"),
        TASK + "  image: null\n  gateway:\nstatus: {phase: Running, workerIP: 10.0.0.1}\n",
        json.dumps(AS_JSON, indent="\t"),
        json.dumps(AS_JSON, separators=(",", ":"), ensure_ascii=False).encode("utf-8-sig"),
        json.dumps([AS_JSON]),
        json.dumps({"kind": "List", "items": [AS_JSON]}),
    ],
    ids=range(11),
)
def test_a_file_as_people_save_it_means_the_same(saved):
    [clean] = resources(TASK)
    assert clean.spec.command == ["sh", "echo é 😀\nexit\n"]
    assert resources(saved) == [clean]


def test_a_series_of_json_values_keeps_its_lines():
    assert refusal(json.dumps(AS_JSON) + '\n\n{"kind": "Task",\n"spce": {}}').startswith(
        "m.yaml:4: unknown key"
    )


@pytest.mark.parametrize("typed", ["8080", "no", "True", "1.10", "007", "0x1F", "1e3", "12:30", "2026-01-01"])
def test_text_stays_as_typed(typed):
    task = spec("Task", f"command: [echo, {typed}]\nenv:\n- name: A\n  value: {typed}")
    assert task.env[0].value == task.command[1] == typed


def test_the_schema_decides_what_a_scalar_means():
    task = spec(
        "Task",
        "debug: yes\ncommand: [ls, ~, null]\nresources: {limits: {cpu: 2}}\nbudget: {max_tokens: '1_000'}",
    )
    assert (task.debug, task.resources.limits.cpu, task.budget.max_tokens) == (True, "2", 1000)
    assert task.command == ["ls", "~", "null"]


def test_parameters_are_free_form():
    model = spec("Model", "parameters: {t: 0.5, n: 1e3, on: true, stop: [no, '1', 007], deep: {a: null}}")
    assert dict(model.parameters["deep"]) == {"a": None}
    assert list(model.parameters["stop"]) == ["no", "1", "007"]
    assert [model.parameters[key] for key in ("t", "n", "on")] == [0.5, 1000, True]


def test_anchors_and_merge_keys():
    body = "resources:\n  requests: &small {cpu: 1, memory: 1Gi}\n  limits: {memory: 2Gi, <<: *small}"
    assert spec("Task", body).resources.limits == ax.ResourceList(cpu="1", memory="2Gi")


@pytest.mark.parametrize(
    ("kind", "other", "usual"),
    [
        ("Task", "workspace: {name: w}", "workspaces: [{name: w, path: /workspace}]"),
        ("Task", "workspace: {name: w, path: /src}", "workspaces: [{name: w, path: /src}]"),
        ("Workspace", "mcp: [{name: a, command: b}]", "mcp: {servers: [{name: a, command: b}]}"),
        ("Model", "secretKeyRef: {name: a, key: b}", "secretKey: {name: a, key: b}"),
        ("Model", "apiKey: {secretKeyRef: {name: a, key: b}}", "secret_key: {name: a, key: b}"),
        ("Model", "secretKey: a\nsecretKeyRef: b", "secretKey: {name: a, key: a}"),
        ("Model", "baseUrl: http://a.example", "baseURL: http://a.example"),
    ],
)
def test_other_shapes(kind, other, usual):
    assert spec(kind, other) == spec(kind, usual) != spec(kind, "")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (manifest("Task", "comand: [a]"), "4: spec: unknown key 'comand'; did you mean 'command'?"),
        (
            manifest("Task", "env:\n- name: A\n  Value: b"),
            "6: spec.env[0]: unknown key 'Value'; did you mean",
        ),
        (manifest("Task", "resources:\n  cpu: 1"), "5: spec.resources: unknown key 'cpu'; it belongs under"),
        (manifest("Task", "zzz: 1"), "4: spec: unknown key 'zzz'; the nearest valid key is"),
        (
            "kind: Task\nmetadata:\n  namespace: a",
            "3: metadata: unknown key 'namespace'; did you mean 'atespace'",
        ),
        (manifest("Task", "debug: true\ndebug: false"), "5: key 'debug' is repeated: see line 4"),
        (
            manifest("Task", "onStateLoss: Fail\non_state_loss: Fail"),
            "5: spec: key 'onStateLoss' is repeated",
        ),
        (
            manifest("Task", "resources:\n  limits:\n    memory: lots"),
            "6: spec.resources.limits.memory: 'lots'",
        ),
        (TASK + "---\n" + TASK.replace("one", "My_Task"), "15: metadata.name: name 'My_Task' is not valid"),
        (manifest("Task", "command: echo hi"), "4: spec.command: must be a list"),
        (manifest("Task", "command:\n- echo a: b"), "5: spec.command[0]: must be text; put quotes"),
        (manifest("Task", "command:\n- echo\n-"), "6: spec.command[1]: is empty"),
        (manifest("Task", "command:\n- !important"), "5: tags are not supported"),
        (manifest("Task", 'command: ["a",\n  // why\n  "b"]'), "5: not valid JSON"),
        (manifest("Task", "gateway: open"), "4: spec.gateway: must be a mapping, such as `name: ...`"),
        (manifest("Task", "debug: maybe"), "4: spec.debug: must be true or false"),
        (manifest("Task", "workspace: {name: a}\nworkspaces: [{name: b}]"), "4: spec: give either"),
        (
            manifest("Task", "workspaces:\n- name: a\n- name: a"),
            "6: spec.workspaces[1]: workspace 'a' is bound",
        ),
        (
            manifest("Gateway", "listeners: [{port: 80.5}]"),
            "4: spec.listeners[0].port: must be a whole number",
        ),
        (
            manifest("Gateway", "listeners: [{port: 9999999999}]"),
            "4: spec.listeners[0].port: 9999999999 is too",
        ),
        (
            manifest("Model", "parameters: {seed: 12345678901234567891}"),
            "4: spec.parameters.seed: this number",
        ),
        (manifest("Model", "apiKey: sk-123"), "4: spec.apiKey: takes only secretKeyRef"),
        ("kind: Taks", "1: unknown kind 'Taks'; did you mean 'Task'?"),
        ("Kind: Task", "1: unknown key 'Kind'; did you mean 'kind'?"),
        ("metadata: {}", "1: kind is missing"),
        ("just words", "1: must be a mapping"),
        (b"kind: Task\n# caf\xe9\n", "2: "),
    ],
)
def test_a_mistake_has_its_file_and_line(text, expected):
    assert refusal(text).startswith(f"m.yaml:{expected}")


@pytest.mark.parametrize(
    ("text", "cure"),
    [
        ("spec:\n\tdebug: true", "not tabs"),
        ("```yaml\nkind: Task\n```", "Markdown fence"),
        ("apiVersion: a\nkind:\N{NO-BREAK SPACE}Task\nspec: {}", "no-break space"),
        ("hosts:\n- host: *.example.com", "starts with '*'"),
        ("goal: Fix this: now", "has ': ' in it"),
    ],
)
def test_a_syntax_error_names_its_cure(text, cure):
    assert cure in refusal(text)


def test_every_mistake_is_listed_at_once():
    text = manifest("Task", "comand: []\nimge: a") + "---\nkind: Gateway\n"
    assert re.findall(r"m.yaml:(\d+)", refusal(text)) == ["4", "5", "7"]


@pytest.mark.parametrize(
    "text",
    [
        "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(20)),
        "a0: &a0 {k: v}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 9}]}}\n" for n in range(20)),
        f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 100}]",
        "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(500)),
        "[" * 100 + "]" * 100,
        "#" * (MAX_BYTES + 1),
        manifest("Task", f"command: [{'x' * (2 << 20)}]"),
    ],
    ids=["aliases", "merges", "long-alias", "deep-alias", "deep", "file", "resource"],
)
def test_past_a_limit_the_limit_is_stated(text):
    assert "the limit is" in refusal(text)


def test_endless_nesting_does_not_overflow_the_stack():
    assert "nest" in refusal("[" * 100_000)


def test_an_alias_cannot_contain_itself():
    assert "no complete anchor" in refusal("a: &a [*a]")


def test_the_atespace_fills_in_but_never_overrides():
    assert resources(TASK)[0].metadata.atespace == "default"
    assert resources(TASK, "team")[0].metadata.atespace == "team"
    with pytest.raises(ManifestError, match="atespace is 'prod', but 'team'"):
        resources(TASK.replace("name: one", "name: one\n  atespace: prod"), "team")


SECRET = "apiVersion: v1\nkind: Secret\ntype: Opaque\nmetadata: {name: s, namespace: team, uid: a}\n"


def test_a_kubernetes_secret():
    [secret] = resources(SECRET + "data: {a: AP8=, b: b2xk}\nstringData: {b: 0123}")
    assert (secret.atespace, secret.name, dict(secret.data)) == ("team", "s", {"a": b"\0\xff", "b": b"0123"})


@pytest.mark.parametrize("line", ["data: {a: hunter2!}", "stringData: hunter2", "stringData: {a: 'hunter2}"])
def test_no_error_quotes_a_secret(line):
    assert "hunter2" not in refusal(SECRET + line)


texts = st.text(st.characters(exclude_characters="\0", exclude_categories=["Cs"])) | st.text(
    " \n\t.-#:'\"a\x1b"
)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.lists(texts, min_size=1, max_size=3), st.sampled_from(["yaml", "json"]))
def test_what_get_prints_applies_as_the_same(arguments, output):
    [task] = resources(TASK)
    task.metadata.creation_timestamp.FromMicroseconds(1_700_000_000_123_456)
    task.spec.command.extend(arguments)
    assert resources(format_one(task, output) + "\n") == [task]
    printed = format_list([task, task], output) + "\n"
    assert resources(printed) == [task, task]
    assert not re.search("[\x00-\x09\x0b-\x1f\x7f-\x9f]", printed)


@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(st.data())
def test_damage_gives_resources_or_a_manifest_error(data):
    text = (
        TASK
        + "  budget: {maxTokens: 5}\n---\n"
        + manifest("Model", "parameters: {a: [1]}")
        + "---\n"
        + SECRET
    )
    pieces = st.sampled_from(
        [*"\n\t :-[]{}&*!|>'\"?,\0", "<<: ", "&a ", "*a ", "!!str ", "null", '"\\ud800"']
    )
    for _ in range(3):
        start = data.draw(st.integers(0, len(text)))
        text = text[:start] + data.draw(pieces) + text[start + data.draw(st.integers(0, 6)) :]
    try:
        assert all(resource.ByteSize() for resource in resources(text))
    except ManifestError as error:
        assert all(re.match(r"m\.yaml:\d+: ", line) for line in error.errors)
