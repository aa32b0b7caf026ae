"""An HTTP server that answers each request with a JSON description of it.

A test controls its timing with files. The server starts to listen once every file named in its
arguments exists. With `?hold=FILE` it notes the request in FILE.held, and answers once FILE exists.
With `?stream=FILE` it sends one chunk at once, and the last once FILE exists. After an `Upgrade`
header it echoes each line in upper case.
"""

import json
import os
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        query = parse_qs(urlsplit(self.path).query)
        if self.headers["Upgrade"]:
            return self.echo()
        if "stream" in query:
            return self.stream(query["stream"][0])
        for name in query.get("hold", []):
            with Path(f"{name}.held").open("a") as held:
                held.write(os.environ["ALLOT_POD"] + "\n")
            wait_for(name)
        seen = {
            "pod": os.environ["ALLOT_POD"],
            "pid": os.getpid(),
            "version": os.environ.get("VERSION"),
            "path": self.path,
            "headers": {name.lower(): value for name, value in self.headers.items()},
            "body": len(self.rfile.read(int(self.headers["Content-Length"] or 0))),
        }
        body = json.dumps(seen).encode()
        self.send_response(200)
        for cookie in query.get("cookie", []):
            self.send_header("Set-Cookie", cookie)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return self.wfile.write(body)

    do_POST = do_GET

    def stream(self, name):
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        self.wfile.write(b"6\r\nfirst\n\r\n")
        wait_for(name)
        self.wfile.write(b"5\r\nlast\n\r\n0\r\n\r\n")

    def echo(self):
        self.send_response(101)
        self.send_header("Connection", "Upgrade")
        self.send_header("Upgrade", self.headers["Upgrade"])
        self.end_headers()
        for line in self.rfile:
            self.wfile.write(line.upper())
        self.close_connection = True


class Server(ThreadingHTTPServer):
    request_queue_size = 128


def wait_for(name):
    while not Path(name).exists():
        time.sleep(0.02)


for gate in sys.argv[1:]:
    wait_for(gate)
Server(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
