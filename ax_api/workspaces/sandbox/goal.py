"""The tool loop that carries out a binding's goal."""

from __future__ import annotations

from .models import CONVERSATIONS, TOOL, ToolCall
from .processes import Deadline, Failed, say, shell

MAX_STEPS = 100
GIVING_UP = "FAILED:"

INSTRUCTIONS = """You prepare the folder {folder} in a Linux sandbox, for an agent that will work there later.
Reach the goal with the run_command tool. Each command runs in a new shell, in that folder, with no input.
Only files under {layers} are kept: install tools there, and leave no process running.
Nobody can answer questions. When the goal is reached, reply with a short summary and no tool call.
If it cannot be reached, reply with a line that starts with {giving_up} and gives the reason."""


def pursue(goal: str, folder: str, layers: list[str], provider: str, deadline: Deadline) -> None:
    say(f"[ax] goal: {goal}")
    instructions = INSTRUCTIONS.format(folder=folder, layers=", ".join(layers), giving_up=GIVING_UP)
    conversation = CONVERSATIONS[provider](instructions, goal, deadline)
    for _ in range(MAX_STEPS):
        try:
            reply = conversation.ask()
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise Failed(
                "GoalFailed", f"the model's reply is not in {provider}'s format: {error!r}"
            ) from None
        say(reply.text)
        if reply.stop:
            raise Failed("GoalFailed", f"the model stopped early: {reply.stop}")
        if reply.calls:
            conversation.answer([(call, _carry_out(call, folder, deadline)) for call in reply.calls])
            continue
        for line in reply.text.splitlines():
            if (plain := line.lstrip("*# ")).startswith(GIVING_UP):
                raise Failed("GoalFailed", f"the model gave up: {plain.removeprefix(GIVING_UP).strip('* ')}")
        say("[ax] goal reached")
        return
    raise Failed("GoalFailed", f"the goal was not reached in {MAX_STEPS} steps")


def _carry_out(call: ToolCall, folder: str, deadline: Deadline) -> str:
    command = call.arguments.get("command") if isinstance(call.arguments, dict) else None
    if call.name != TOOL["name"] or not isinstance(command, str) or "\0" in command:
        return f"error: the only tool is {TOOL['name']}, which takes the string `command`"
    code, output = shell(command, folder, deadline)
    return f"exit code {code}\n{output}"
