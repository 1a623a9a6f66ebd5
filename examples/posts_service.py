"""A web service that stores posts, and rejects any that nearly repeats a stored one.

    pip install flask gunicorn
    gunicorn --preload --workers 4 'examples.posts_service:create_app("posts.lsh")'
    curl localhost:8000/posts --json '{"author": "ann", "text": "my first post"}'

The workers share nothing but the database's directory. See docs/guides/web-server.md.
"""

from typing import Any
from uuid import uuid4

from flask import Flask, abort, request
from flask.typing import ResponseReturnValue as Response
from werkzeug.exceptions import HTTPException

import lshdb


def read_fields(*names: str) -> list[str]:
    body: Any = request.get_json()
    if not isinstance(body, dict) or not all(isinstance(body.get(name), str) for name in names):
        abort(400, f"send a JSON object with the strings {', '.join(names)}")
    return [body[name] for name in names]


def make_conflict_response(original: lshdb.Hit) -> Response:
    return {"error": "this repeats a post", "original": original.id, "score": original.score}, 409


def create_app(path: str, timeout: float = 5) -> Flask:
    db = lshdb.open(path, create=True, timeout=timeout)
    posts = db.create_index("posts", "text", threshold=0.8, recall=0.9999, exist_ok=True)
    posts.warm_up("any post")

    app = Flask(__name__)
    app.config["MAX_CONTENT_LENGTH"] = 1 << 18

    @app.post("/posts")
    def create_post() -> Response:
        author, text = read_fields("author", "text")
        id = uuid4().hex
        if original := posts.insert_if_new(id, text, {"author": author}):
            return make_conflict_response(original)
        return {"id": id}, 201, {"Location": f"/posts/{id}"}

    @app.get("/posts/<id>")
    def get_post(id: str) -> Response:
        with db.snapshot():
            post = posts[id]
            hits = posts.query(post.value, k=6, threshold=0.6)
        related = [{"id": hit.id, "score": hit.score} for hit in hits if hit.id != id]
        return {"text": post.value, **(post.meta or {}), "related": related[:5]}

    @app.put("/posts/<id>")
    def update_post(id: str) -> Response:
        [text] = read_fields("text")
        with db.transaction():
            meta = posts[id].meta
            # The best hit may be this post's old text, so two are needed.
            if others := [hit for hit in posts.query(text, k=2) if hit.id != id]:
                return make_conflict_response(others[0])
            posts.upsert(id, text, meta)
        return {"id": id}

    @app.delete("/posts/<id>")
    def delete_post(id: str) -> Response:
        if not posts.delete(id):
            abort(404, "there is no such post")
        return "", 204

    @app.errorhandler(HTTPException)
    def handle_http_error(error: HTTPException) -> Response:
        return {"error": error.description}, error.code or 500

    @app.errorhandler(lshdb.InvalidValueError)
    def handle_invalid_value(error: lshdb.Error) -> Response:
        return {"error": str(error)}, 400

    @app.errorhandler(lshdb.NotFoundError)
    def handle_not_found(_: lshdb.Error) -> Response:
        return {"error": "there is no such post"}, 404

    @app.errorhandler(lshdb.LockTimeoutError)
    def handle_lock_timeout(_: lshdb.Error) -> Response:
        # The error's message names the database's path, so it is not sent to the client.
        return {"error": "the service is busy; nothing was stored"}, 503, {"Retry-After": "1"}

    return app
