"""Runs in a sandbox: a coding agent's working set, which is a heap and a small repository with tests.

A request for /step/N reads every page of the heap and rewrites part of it. It then edits N modules in turn,
and runs each one's tests.
"""

import json
import os
import random
import subprocess
import sys
import zlib
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

MIB, PAGE = 1 << 20, 4096
HEAP_MIB, REWRITTEN_MIB = 100, 2
MODULES, FUNCTIONS = 40, 20

FUNCTION = """
def ranked_{n}(text):
    counts = collections.Counter(re.findall(r"\\w+", text))
    return json.dumps([REVISION, counts.most_common({n} + 1)])
"""
TEST = """
    def test_{n}(self):
        revision, words = json.loads(module.ranked_{n}(" ".join(str(i % 97) for i in range(1000))))
        self.assertEqual((revision, len(words)), (int(os.environ["REVISION"]), {n} + 1))
"""

heap = [bytearray(random.randbytes(MIB)) for _ in range(HEAP_MIB)]
sums = [zlib.crc32(block[::PAGE]) for block in heap]
count = 0


def write_module(number: int, revision: int) -> None:
    functions = "".join(FUNCTION.format(n=n) for n in range(FUNCTIONS))
    source = f"import collections, json, re\nREVISION = {revision}\n{functions}"
    (file := Path(f"project/module_{number}.py")).write_text(source)
    os.utime(file, (revision, revision))  # Python would miss an edit within the same second.


def write_repository() -> None:
    for folder in ("project", "tests"):
        Path(folder).mkdir()
        Path(folder, "__init__.py").touch()
    for number in range(MODULES):
        write_module(number, 0)
        imports = f"import json, os, unittest\nfrom project import module_{number} as module\n"
        tests = "".join(TEST.format(n=n) for n in range(FUNCTIONS))
        Path(f"tests/test_{number}.py").write_text(f"{imports}class Test(unittest.TestCase):{tests}")


def step(edits: int) -> bool:
    """Whether the heap was intact and the tests passed."""
    global count
    count += 1
    intact = sums == [zlib.crc32(block[::PAGE]) for block in heap]
    for block in random.sample(range(HEAP_MIB), REWRITTEN_MIB):
        heap[block][:] = random.randbytes(MIB)
        sums[block] = zlib.crc32(heap[block][::PAGE])
    return all(edit_and_test((count + each) % MODULES) for each in range(edits)) and intact


def edit_and_test(module: int) -> bool:
    write_module(module, count)
    command = [sys.executable, "-m", "unittest", f"tests.test_{module}"]
    tests = subprocess.run(
        command, env={"REVISION": str(count)}, stdin=subprocess.DEVNULL, capture_output=True
    )
    return tests.returncode == 0


class Agent(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        right = not self.path.startswith("/step/") or step(int(self.path.removeprefix("/step/")))
        reply = json.dumps({"count": count, "right": right}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)


write_repository()
HTTPServer(("127.0.0.1", 8080), Agent).serve_forever()
