"""`harbor run` with its agent Terminus 2, whose model is a script on loopback, and then with no agent."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

FIX = "sed -i 's/== 0/== 0 and year % 100 != 0 or year % 400 == 0/' leap.py; echo edited $((6 * 7))\n"


class Model(BaseHTTPRequestHandler):
    def do_POST(self):
        messages = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"]
        turn = {
            "analysis": "",
            "plan": "",
            "commands": [{"keystrokes": FIX if len(messages) == 1 else "", "duration": 1}],
            "task_complete": "edited 42" in json.dumps(messages),
        }
        message = {"role": "assistant", "content": json.dumps(turn)}
        reply = {
            "choices": [{"index": 0, "finish_reason": "stop", "message": message}],
            "usage": {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2},
        }
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


def reward(job, *options):
    harbor = Path(sys.executable).with_name("harbor")
    where = ["--path", sys.argv[1], "--env=e2b", "--jobs-dir=jobs", f"--job-name={job}"]
    subprocess.run([harbor, "run", "--quiet", "--yes", *where, *options], check=True)
    [result] = (json.loads(file.read_text()) for file in Path("jobs", job).glob("*/result.json"))
    assert not result["exception_info"], result["exception_info"]
    return result["verifier_result"]["rewards"]["reward"]


server = HTTPServer(("127.0.0.1", 0), Model)
threading.Thread(target=server.serve_forever, daemon=True).start()
settings = [f"--agent-kwarg=api_base=http://127.0.0.1:{server.server_port}/v1", "--agent-kwarg=max_turns=30"]
recorded = os.environ["HAS_DEV_TTY"] == "True"  # asciinema needs it.
settings.append(f"--agent-kwarg=record_terminal_session={json.dumps(recorded)}")
assert reward("fixed", "--agent=terminus-2", "--model=openai/gpt-4o", *settings) == 1
[shown] = Path("jobs/fixed").glob("*/agent/recording.cast" if recorded else "*/agent/*.pane")
assert "edited 42" in shown.read_text()
assert reward("untouched", "--agent=nop") == 0
