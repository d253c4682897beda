"""Agents that make one model call after another, and stream each word of the replies to a client."""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from random import Random

from ax_api.demo.fake_provider import Answer, Call
from bench.chaos.history import Violation
from bench.chaos.subject import PATIENCE_SECONDS, retry
from bench.failover.requests import Dial, get
from substrate.client.blocking import Client
from substrate.proto import control_pb2 as pb
from substrate.proto.control_pb2_grpc import ControlStub

KEY, PORT, LAST = "sk-failover", 8080, "last"
WORDS, WORD_SECONDS = 5, 0.1
# It repeats no call, and after a failed one it ends its client's stream.
PROGRAM = f"""
import http.client, itertools, json, os, socket, urllib.parse
url = urllib.parse.urlsplit(os.environ["ANTHROPIC_BASE_URL"])
listener = socket.create_server(("127.0.0.1", {PORT}))
while not (request := (client := listener.accept()[0]).recv(9999)):
    pass
name = request.split()[1][1:].decode()
client.sendall(b"HTTP/1.0 200 OK\\r\\n\\r\\n")
word = ""
try:
    for number in itertools.takewhile(lambda _: word != "{LAST}", itertools.count()):
        asked = [dict(role="user", content=f"{{name}}.{{number}}")]
        body = json.dumps(dict(model="m", messages=asked, max_tokens=99, stream=True))
        line = http.client.HTTPConnection(url.netloc)
        line.request("POST", url.path + "/v1/messages", body)
        if (reply := line.getresponse()).status != 200:
            raise OSError(reply.read())
        while b"message_stop" not in (event := next(reply)):
            if b"text_delta" in event:
                word = json.loads(event[5:])["delta"]["text"].strip()
                client.sendall(word.encode() + b"\\n")
        reply.read()
        line.close()
except Exception as error:
    client.sendall(repr(error).encode() + b"\\n")
client.close()
os.read(os.pipe()[0], 1)
"""


def _words(prompt: str) -> list[str]:
    return [f"{prompt}.{index}" for index in range(WORDS)]


class Model:
    """The provider's script. Once `finishing` is set it answers at once, and tells each agent to stop."""

    def __init__(self, thinking: float) -> None:
        self._thinking = thinking
        self.prompts: list[str] = []
        self.finishing = threading.Event()

    def answer(self, call: Call) -> Answer:
        self.prompts.append(prompt := call.body["messages"][0]["content"])
        is_last = self.finishing.wait(self._thinking * Random(prompt).uniform(0.5, 1.5))
        text = " ".join(_words(prompt) + [LAST] * is_last)
        return Answer(text, before_word=lambda _: time.sleep(WORD_SECONDS))


class Agents:
    def __init__(self, client: Client, provider_url: str, count: int, model: Model) -> None:
        self._model, self._names = model, [f"agent-{number}" for number in range(count)]
        self._streams: dict[str, Future[int]] = {}
        client.put_secret("model", {"key": KEY})
        secret = pb.SecretKey(name="model", key="key")
        route = pb.ModelRoute(name="m", provider="anthropic", model="m", base_url=provider_url, secret=secret)
        access = pb.Access(models=[route], max_tokens=1_000_000)
        spec = pb.ActorSpec(command=["python3", "-S", "-c", PROGRAM], port=PORT, access=access)
        spec.start_timeout = PATIENCE_SECONDS
        with client.endpoint.channel() as channel:
            template = pb.Template(atespace=client.atespace, name="agent", spec=spec, golden=True)
            ControlStub(channel).CreateTemplate(template, metadata=client.endpoint.metadata)
        for name in self._names:
            client.create(name, template="agent")

    def start(self, routers: Sequence[Dial], token: str) -> None:
        """Start one through each router at a time. Returns once all have made a model call."""
        threads = ThreadPoolExecutor(len(self._names))
        try:
            for first in range(0, len(self._names), len(routers)):
                names = self._names[first : first + len(routers)]
                for name, dial in zip(names, routers, strict=False):
                    self._streams[name] = threads.submit(_read_stream, dial, token, name)
                for name in names:
                    retry(partial(self._has_asked, name), f"{name} has made a model call")
        finally:
            threads.shutdown(wait=False)

    def _has_asked(self, name: str) -> bool:
        self.require_no_problem()
        return f"{name}.0" in self._model.prompts

    def require_no_problem(self) -> None:
        for stream in self._streams.values():
            if stream.done():
                stream.result()

    def count_parked(self, client: Client) -> int:
        return sum(client.get(name).info().state == "Suspended" for name in self._names)

    def finish(self, client: Client) -> int:
        """Have the agents stop, and compare what their clients, the provider and the ledger counted."""
        self._model.finishing.set()
        relayed = {name: stream.result() for name, stream in self._streams.items()}
        expected = Counter(f"{name}.{number}" for name, calls in relayed.items() for number in range(calls))
        if (sent := Counter(self._model.prompts)) != expected:
            raise Violation(f"calls were repeated or never relayed: {dict(sent - expected)}")
        tokens = Answer().prompt_tokens + Answer().completion_tokens
        for name, calls in relayed.items():
            info = client.get(name).info()
            charged = info.usage.prompt_tokens + info.usage.completion_tokens
            if (charged, info.usage.cut_calls, info.rollbacks) != (calls * tokens, 0, 0):
                raise Violation(f"{name} made {calls} calls of {tokens} tokens, but its record says {info}")
        return sum(relayed.values())


def _read_stream(dial: Dial, token: str, name: str) -> int:
    """Returns how many whole replies came."""
    with get(dial, token, name, f"/{name}") as reply:
        words = [line.decode().strip() for line in reply]
    calls = len(words) // WORDS
    if words != [word for number in range(calls) for word in _words(f"{name}.{number}")] + [LAST]:
        raise Violation(f"the stream of {name} lost or repeated something, or ended early: {words}")
    return calls
