"""The example service, under gunicorn with worker processes, on a loopback socket of our own."""

import http.client
import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import psutil
import pytest

import lshdb

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="gunicorn forks")
ROOT = Path(__file__).parents[2]


def make_story(number, ending=""):
    return " ".join(f"story{number}word{n}" for n in range(40)) + f" {ending}"


class Service:
    def __init__(self, process, port, log):
        self.process, self.port, self.log = process, port, log

    def send_request(self, method, url, body=None):
        # A request waits in the socket's queue until the kernels are compiled and a worker is up.
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=300)) as client:
            client.request(method, url, json.dumps(body), {"Content-Type": "application/json"})
            response = client.getresponse()
            return response.status, json.loads(response.read() or "null")

    def post(self, text):
        return self.send_request("POST", "/posts", {"author": "tester", "text": text})

    def read_inserting_workers(self):
        lines = map(str.split, self.log.read_text().splitlines())
        return {worker for worker, status in lines if status == "201"}


@contextmanager
def serve(path, timeout=60):
    log = path.with_suffix(".log")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "gunicorn", "--preload", "--workers=3"]
        command += [f"--bind=fd://{listener.fileno()}", "--no-control-socket"]
        command += [f"--access-logfile={log}", "--access-logformat=%(p)s %(s)s"]
        command += [f"examples.posts_service:create_app({str(path)!r}, {timeout})"]
        process = subprocess.Popen(command, cwd=ROOT, pass_fds=[listener.fileno()])
        port = listener.getsockname()[1]
    try:
        yield Service(process, port, log)
    finally:
        process.terminate()
        process.wait()


def test_racing_workers_store_one_copy_of_each_post(path):
    # Enough stories for the workers to flush and merge segments while they race.
    stories, copies = 520, 3
    texts = [make_story(n, f"copy{copy}") for n in range(stories) for copy in range(copies)]
    with serve(path) as service, ThreadPoolExecutor(6) as clients:
        responses = list(clients.map(service.post, texts))
        for worker in psutil.Process(service.process.pid).children():
            worker.kill()
        late = service.post(make_story(7))  # Served by a worker that replaces them.
    assert len(service.read_inserting_workers()) > 1

    stored = {}
    for first in range(0, len(texts), copies):
        group = responses[first : first + copies]
        [(id, text)] = [
            (body["id"], texts[n]) for n, (code, body) in enumerate(group, first) if code == 201
        ]
        stored[id] = text
        rejected = [(code, body["original"], body["score"]) for code, body in group if code != 201]
        assert rejected == [(409, id, 38 / 40)] * (copies - 1)
    assert (late[0], late[1]["original"]) == (409, list(stored)[7])
    with lshdb.open(path) as db:
        assert {item.id: item.value for item in db["posts"].items()} == stored
        assert db.check() == []


def test_each_request_gets_the_expected_response(path):
    with serve(path, timeout=0.2) as service:
        first, second = (service.post(make_story(n))[1]["id"] for n in (1, 2))
        related = make_story(1, " ".join(f"more{n}" for n in range(12)))
        assert (
            service.send_request("PUT", f"/posts/{second}", {"text": make_story(1, "again")})[0]
            == 409
        )
        assert (
            service.send_request("PUT", f"/posts/{second}", {"text": make_story(2, "edited")})[0]
            == 200
        )
        assert service.send_request("PUT", f"/posts/{second}", {"text": related})[0] == 200
        assert service.send_request("GET", f"/posts/{second}") == (
            200,
            {"text": related, "author": "tester", "related": [{"id": first, "score": 38 / 50}]},
        )

        for body in None, [], {"text": "no author"}, {"author": "tester", "text": 7}:
            assert service.send_request("POST", "/posts", body)[0] == 400
        # Half an emoji, as JavaScript cuts one: a text may have it, but metadata may not.
        assert service.send_request("POST", "/posts", {"author": "\ud83d", "text": "cut"})[0] == 400
        assert service.post("cut \ud83d")[0] == 201
        for method in "GET", "PUT", "DELETE":
            assert service.send_request(method, "/posts/unknown", {"text": "any"})[0] == 404

        with lshdb.open(path) as db, db.transaction():
            assert service.post(make_story(3))[0] == 503
            assert service.post(make_story(1))[0] == 409
            assert service.send_request("GET", f"/posts/{first}")[0] == 200
        assert service.post(make_story(3))[0] == 201

        assert service.send_request("DELETE", f"/posts/{first}") == (204, None)
        assert service.post(make_story(1))[0] == 201
