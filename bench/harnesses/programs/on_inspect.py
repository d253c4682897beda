"""An Inspect task with two samples. The scripted model fixes the bug in one, which alone must score."""

import sys
from pathlib import Path

import inspect_ai
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import CORRECT, INCORRECT, Score, accuracy, scorer
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash, python, text_editor
from inspect_ai.util import sandbox

TASK = Path(sys.argv[1])
LOOK = [("bash", {"command": "cat leap.py"}), ("python", {"code": "import leap; print(leap.is_leap(1900))"})]
EDIT = {"command": "str_replace", "path": "/app/leap.py", "old_str": "== 0"}
FIX = ("text_editor", EDIT | {"new_str": "== 0 and year % 100 != 0 or year % 400 == 0"})
SCRIPTS = {"fix": [*LOOK, FIX], "look": LOOK}


def model(messages, *_):
    results = [message for message in messages if message.role == "tool"]
    assert not any(result.error for result in results), results
    if calls := SCRIPTS[messages[0].text][len(results) :]:
        output = ModelOutput.for_tool_call("mockllm", *calls[0])
    else:
        assert "year % 4" in results[0].text and results[1].text.strip() == "True", results
        output = ModelOutput.from_content("mockllm", "Done.")
    output.usage = ModelUsage()  # Or Inspect downloads a tokenizer to count with.
    return output


@scorer(metrics=[accuracy()])
def checked():
    async def score(state, target):
        result = await sandbox().exec(["python3", "/tests/check.py"])
        return Score(value=CORRECT if result.success else INCORRECT, explanation=result.stderr)

    return score


task = inspect_ai.Task(
    dataset=[Sample(id, id=id, files={"/tests/check.py": str(TASK / "tests/check.py")}) for id in SCRIPTS],
    solver=[use_tools(bash(timeout=120), python(timeout=120), text_editor()), generate()],
    scorer=checked(),
    sandbox=("e2b", str(TASK / "environment/Dockerfile")),
)
[log] = inspect_ai.eval(task, get_model("mockllm/model", custom_outputs=model), display="plain")
assert log.status == "success", log.error
scores = {sample.id: sample.scores["checked"].value for sample in log.samples}
assert scores == {"fix": CORRECT, "look": INCORRECT}, scores
