import json

import yaml
from google.protobuf import json_format
from hypothesis import given, settings
from hypothesis import strategies as st

from ax_api.proto import ax_pb2 as ax
from ax_api.resources.render import dump, to_dict, to_yaml


def test_keys_are_in_schema_order_and_zero_values_are_left_out():
    task = ax.Task(kind="Task", status={"worker_ip": "10.0.0.1", "exit_code": 0}, spec={"debug": False})
    task.spec.budget.max_tokens = 5
    task.spec.command.extend(["True", "1e3", "no"])
    task.metadata.creation_timestamp.FromSeconds(86400)
    assert to_yaml(task).splitlines() == [
        "kind: Task",
        "metadata:",
        "  creationTimestamp: 1970-01-02T00:00:00Z",
        "spec:",
        "  command:",
        '    - "True"',
        '    - "1e3"',
        '    - "no"',
        "  budget:",
        "    maxTokens: 5",
        "status:",
        "  workerIP: 10.0.0.1",
        "  exitCode: 0",
    ]


def test_whole_numbers_in_parameters_stay_whole():
    model = ax.ModelSpec(parameters={"topK": 40, "temperature": 0.5, "stop": ["a"]}, base_url="http://h")
    assert json.dumps(to_dict(model)) == (
        '{"parameters": {"stop": ["a"], "temperature": 0.5, "topK": 40}, "baseURL": "http://h"}'
    )


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.text()))
def test_any_text_reads_back_unchanged(words):
    spec = ax.TaskSpec(command=words)
    assert json_format.ParseDict(yaml.safe_load(to_yaml(spec)), ax.TaskSpec()) == spec


TEXT = st.text() | st.text("a1.-_/ ,;=():#\n'eyT", max_size=6) | st.sampled_from(["true", "2026-01-31", "="])
VALUES = st.recursive(
    st.none() | st.booleans() | st.floats(allow_nan=False, allow_infinity=False) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None, database=None)
@given(st.dictionaries(TEXT, VALUES, max_size=3))
def test_the_layout_is_pyyamls(parameters):
    spec = ax.ModelSpec(parameters=parameters)
    assert to_yaml(spec) == dump(to_dict(spec)).replace("\n...\n", "\n")
