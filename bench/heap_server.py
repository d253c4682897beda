"""Runs in a sandbox: a random heap, part of which each request rewrites.

HEAP_MIB and CHURN_MIB are put in front of this text. /moving rewrites the next region, /scattered as many
pages chosen at random, and /verify compares the heap with a checksum that is kept page by page.
"""

import json
import mmap
import os
import random
import zlib
from array import array
from collections.abc import Iterable
from http.server import BaseHTTPRequestHandler, HTTPServer

PAGE = 4096
PAGES, CHURN = (globals()[name] * 256 for name in ("HEAP_MIB", "CHURN_MIB"))

heap = mmap.mmap(-1, PAGES * PAGE, flags=mmap.MAP_PRIVATE)
sums = array("I", bytes(4 * PAGES))
secret, count, intact = os.urandom(16).hex(), 0, True


def check(pages: Iterable[int]) -> None:
    global intact
    intact &= all(zlib.crc32(heap[page * PAGE : (page + 1) * PAGE]) == sums[page] for page in pages)


def churn(pages: list[int]) -> None:
    global count
    check(pages)  # Or new content would hide damage.
    rewrite(pages)
    count += 1


def rewrite(pages: list[int]) -> None:
    for start in range(0, len(pages), 256):
        fresh = os.urandom(256 * PAGE)
        for index, page in enumerate(pages[start : start + 256]):
            content = heap[page * PAGE : (page + 1) * PAGE] = fresh[index * PAGE : (index + 1) * PAGE]
            sums[page] = zlib.crc32(content)


class Heap(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/moving":
            churn([(count * CHURN + page) % PAGES for page in range(CHURN)])
        elif self.path == "/scattered":
            churn(random.sample(range(PAGES), CHURN))
        elif self.path == "/verify":
            check(range(PAGES))
        reply = json.dumps({"secret": secret, "count": count, "intact": intact}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)


rewrite(list(range(PAGES)))
HTTPServer(("127.0.0.1", 8080), Heap).serve_forever()
