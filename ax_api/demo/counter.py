"""An ordinary HTTP server with a secret and a counter in RAM, and a journal in its working directory."""

import json
import os
from http.server import BaseHTTPRequestHandler, HTTPServer

secret, count = "", 0


class Counter(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        global secret, count
        secret, count = secret or os.urandom(16).hex(), count + 1
        with open("journal", "ab") as journal:
            journal.write(self.rfile.read(int(self.headers["Content-Length"])))
        with open("journal") as written:
            reply = json.dumps({"secret": secret, "count": count, "journal": written.read()}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)


if __name__ == "__main__":
    HTTPServer(("127.0.0.1", 8080), Counter).serve_forever()
