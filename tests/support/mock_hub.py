"""As much of the Hugging Face hub as a download needs, on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
from huggingface_hub import constants

from hybrid.hub import local_models

COMMIT = "c" * 40


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # {repo: {file: bytes}}
        self.requests = []  # (method, path, first byte asked for)
        self.user_agents = set()
        self.refusal = None  # a status for every request
        self.budget = None  # bytes of files that are sent before connections drop
        self.stall = None  # an event to wait for instead of dropping at once
        self.burst = None  # bytes after which each connection drops
        self.ranges = True
        self.corrupt = False
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def transfers(self):
        return [(path.rpartition("/")[2], at) for _, path, at in self.requests if path.startswith("/cdn/")]

    def close(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients hang up on purpose."""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(self.path.partition("?")[0])
        start = int(re.sub(r"\D", "", self.headers.get("Range", "0")))
        hub.requests.append((self.command, path, start))
        hub.user_agents.add(self.headers["User-Agent"])
        match = re.fullmatch(r"(/api/models|/cdn|)/([^/]+/[^/]+)(?:/resolve/\w+/(.+))?", path)
        if hub.refusal or not match or match[2] not in hub.repos:
            return self.answer(hub.refusal or 401, {})
        files = hub.repos[match[2]]
        if match[1] == "/api/models":
            listing = {"id": match[2], "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
            return self.answer(200, {}, json.dumps(listing).encode())
        if match[3] not in files:
            return self.answer(404, {"X-Error-Code": "EntryNotFound"})
        data = files[match[3]]
        if match[1] == "/cdn" and self.command == "GET":
            return self.send_file(data, start if hub.ranges else 0)
        facts = {"X-Repo-Commit": COMMIT, "X-Linked-Size": len(data)}
        facts["X-Linked-Etag"] = f'"{hashlib.sha256(data).hexdigest()}"'
        if self.command == "HEAD":
            return self.answer(200, facts)
        return self.answer(302, facts | {"Location": f"{hub.url}/cdn{self.path}"})

    do_HEAD = do_GET

    def send_file(self, data, start):
        hub = self.server
        body = (data[::-1] if hub.corrupt else data)[start:][: hub.budget][: hub.burst]
        if hub.budget is not None:
            hub.budget -= len(body)
        self.answer(206 if start else 200, {"Content-Length": len(data) - start}, body)
        if hub.stall:
            hub.stall.wait(120)

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture(autouse=True)
def mock_hub(tmp_path, monkeypatch):
    """The hub on loopback, and empty stores. The library reads its environment when it is imported."""
    server = MockHub()
    places = {
        name: str(tmp_path / name)
        for name in (
            "HYBRID_HOME",
            "HF_HOME",
            "HF_HUB_CACHE",
            "OLLAMA_MODELS",
            "LLAMA_CACHE",
            "HOME",
            "USERPROFILE",
        )
    }
    for name, value in (places | {"HF_ENDPOINT": server.url, "no_proxy": "127.0.0.1"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", places["HF_HUB_CACHE"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    yield server
    server.close()


def listed():
    return {model.name: model.source for model in local_models() if model.name != "demo"}
