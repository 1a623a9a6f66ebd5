"""FastAPI dependencies that yield a transaction, under uvicorn on a loopback socket."""

import asyncio
import http.client
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import Annotated

import pytest
import uvicorn
from fastapi import Depends, FastAPI, HTTPException

import lshdb


def append_item(transaction, fails):
    """A read followed by a write, which gives duplicate ids unless transactions are isolated."""
    index = transaction["sets"]
    index.insert(id := len(index), [id])
    if fails:
        raise HTTPException(409)
    return id


def create_app(db, dependency_style, handler_style):
    def begin_sync():
        with db.begin() as transaction:
            yield transaction

    async def begin_async():
        async with db.begin() as transaction:
            yield transaction

    async def begin_async_with_plain_with():
        with db.begin() as transaction:
            yield transaction

    def begin_readonly():
        with db.begin(readonly=True) as transaction:
            yield transaction

    dependencies = {"sync": begin_sync, "async": begin_async, "plain": begin_async_with_plain_with}
    Writer = Annotated[lshdb.Transaction, Depends(dependencies[dependency_style], scope="function")]

    def append_sync(transaction: Writer, fails: bool = False):
        return append_item(transaction, fails)

    async def append_async(transaction: Writer, fails: bool = False):
        return await asyncio.to_thread(append_item, transaction, fails)

    app = FastAPI()
    app.post("/items")(append_sync if handler_style == "sync" else append_async)

    @app.get("/items")
    async def count_items(transaction: Annotated[lshdb.Transaction, Depends(begin_readonly)]):
        return await asyncio.to_thread(len, transaction["sets"])

    return app


@contextmanager
def serve(app):
    """Yield a function that sends a request and returns its status and body."""

    def send_request(method, url):
        with closing(http.client.HTTPConnection(*address, timeout=120)) as client:
            client.request(method, url)
            response = client.getresponse()
            return response.status, json.loads(response.read())

    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0), backlog=256) as listener:
        address = listener.getsockname()
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield send_request
        finally:
            server.should_exit = True
            thread.join()


# 60 clients are more than FastAPI has threads, which only `async with` is independent of.
@pytest.mark.parametrize("handler_style", ["sync", "async"])
@pytest.mark.parametrize(
    ("dependency_style", "clients"), [("sync", 8), ("async", 60), ("plain", 4)]
)
def test_dependency_commits_or_rolls_back(db, dependency_style, handler_style, clients):
    index = db.create_index("sets", "set")
    urls = ["/items", "/items", "/items?fails=true"] * 20
    app = create_app(db, dependency_style, handler_style)
    with serve(app) as send_request, ThreadPoolExecutor(clients) as pool:
        responses = list(pool.map(lambda url: send_request("POST", url), urls))
        assert send_request("GET", "/items") == (200, 40)
    assert [status for status, _ in responses] == [200, 200, 409] * 20
    assert sorted(id for status, id in responses if status == 200) == list(index) == [*range(40)]


@pytest.mark.parametrize("dependency_style", ["sync", "async", "plain"])
def test_waiting_writer_does_not_block_the_event_loop(db, dependency_style):
    db.create_index("sets", "set")
    with serve(create_app(db, dependency_style, "async")) as send, ThreadPoolExecutor(1) as pool:
        with db.transaction():
            waiting = pool.submit(send, "POST", "/items")
            wait_queue = db._connection.directory._lock._wait_queue
            while len(wait_queue) < 2:
                assert not waiting.done()
                threading.Event().wait(0.005)
            assert send("GET", "/items") == (200, 0)
        assert waiting.result() == (200, 0)
