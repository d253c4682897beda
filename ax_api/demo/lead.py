"""The lead agent of `ax demo --team`: counts primes, with one child Task for each range of numbers."""

import http.client
import json
import os
import sys

CHILD = r"""
set -eu
if [ "$ROLE" = flaky ] && [ "$AX_ATTEMPT" = 1 ]; then echo "giving up" >&2; exit 1; fi
if [ "$ROLE" = careful ]; then
    curl -fsS -d "{\"action\": \"count the primes from $1 to $2\"}" \
        "$AX_METADATA_URL/metadata/v1alpha1/ax/approvals" | grep '"approved": true'
fi
curl -fsS -d "{\"max_tokens\": 50, \"messages\": [{\"role\": \"user\", \"content\": \"plan $1 to $2\"}]}" \
    "$OPENAI_BASE_URL/chat/completions"
seq "$1" "$2" | factor | grep -c '^[0-9]*: [0-9]*$' > count
"""


def ask(method: str, path: str, manifest: object = None) -> bytes:
    """Asking again is always safe, so a reset connection is simply tried again."""
    while True:
        server = http.client.HTTPConnection(os.environ["AX_METADATA_URL"].removeprefix("http://"))
        try:
            body = json.dumps(manifest) if manifest else None
            server.request(method, f"/metadata/v1alpha1/ax/children{path}", body)
            reply = server.getresponse()
            answer = reply.read()
        except ConnectionError:
            continue
        finally:
            server.close()
        if reply.status != http.client.OK:
            sys.exit(answer.decode())
        return answer


def main(children: int, size: int, flaky: int, careful: int) -> None:
    names = [f"part-{number:02}" for number in range(children)]
    for number, name in enumerate(names):
        spec = {
            "command": ["sh", "-c", CHILD, name, str(number * size + 1), str((number + 1) * size)],
            "env": [{"name": "ROLE", "value": {flaky: "flaky", careful: "careful"}.get(number, "plain")}],
            "retries": 1,
            "outputs": ["count"],
        }
        ask("POST", "", {"kind": "Task", "metadata": {"name": name}, "spec": spec})
    total = 0
    for name in names:
        if json.loads(ask("GET", f"/{name}?wait=true"))["status"]["phase"] != "Completed":
            sys.exit(f"{name} failed: {ask('GET', f'/{name}/logs').decode()}")
        total += int(ask("GET", f"/{name}/outputs/count"))
    with open("total", "w") as file:
        print(total, file=file)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
