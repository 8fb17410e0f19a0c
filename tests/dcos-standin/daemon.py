"""Stands in for the health and drain endpoints of Exhibitor and Mesos."""

import json
import os
import socket
import sys
import threading
import time
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KIND, ADDRESS, MASTERS = sys.argv[1], sys.argv[2], sys.argv[3].split()
STARTED = time.time()
DRAINING = {}


def note(event):
    with open("/var/log/dcos-standin", "a") as log:
        print(f"{time.time():.9f}", socket.gethostname(), event, file=log)


def is_up():
    """It takes a moment to start, and a test can keep it from ever doing so."""
    return time.time() > STARTED + 1 and not (
        os.path.exists("/broken") and os.path.getmtime("/broken") < STARTED
    )


def serves(master):
    try:
        return json.load(urllib.request.urlopen(f"http://{master}:8181/up", timeout=2))
    except OSError:
        return False


def is_healthy():
    return is_up() and 2 * sum(map(serves, MASTERS)) > len(MASTERS)


class Handler(BaseHTTPRequestHandler):
    def answer(self, body, status=200):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def do_GET(self):
        if self.path == "/up":
            self.answer(is_up())
        elif self.path == "/poststart":
            self.answer({}, 200 if is_healthy() else 503)
        elif self.path == "/metrics/snapshot":
            name = "registrar/log/recovered" if KIND == "master" else "slave/registered"
            self.answer({name: float(is_healthy())})
        elif self.path == "/exhibitor/v1/cluster/status":
            self.answer([{"description": "serving" if serves(it) else "down"} for it in MASTERS])
        else:
            self.answer({}, 404)

    def do_POST(self):
        call = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/api/v1" and call["type"] == "DRAIN_AGENT":
            drain = call["drain_agent"]
            assert drain["mark_gone"] and drain["max_grace_period"]["seconds"] > 0
            DRAINING[drain["agent_id"]["value"]] = 2
            self.answer({})
        elif self.path == "/api/v1" and call["type"] == "GET_AGENTS":
            for agent in list(DRAINING):
                DRAINING[agent] -= 1
                if not DRAINING[agent]:
                    del DRAINING[agent]
                    note(f"drained {agent}")
            agents = [{"agent_info": {"id": {"value": agent}}} for agent in DRAINING]
            self.answer({"get_agents": {"agents": agents}})
        else:
            self.answer({}, 400)


for port in (8181, 5050 if KIND == "master" else 5051):
    threading.Thread(target=ThreadingHTTPServer((ADDRESS, port), Handler).serve_forever).start()
while not is_healthy():
    time.sleep(0.05)
note("healthy")
