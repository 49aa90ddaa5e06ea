"""A model hub on loopback, as much of one as `huggingface_hub` needs to download and to commit small files."""

import base64
import hashlib
import json
import socket
from collections import defaultdict
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler
from tempfile import TemporaryDirectory

import pytest
from huggingface_hub import constants

from hs_assets_tests.support.hub import serving

COMMIT, TOKEN = "c" * 40, "hf_for_the_loopback_hub"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        parts, hub = self.path.split("?")[0].strip("/").split("/"), self.server
        if parts[:2] == ["api", "models"] and (name := "/".join(parts[2:4])) in hub.private:
            return self.reply(200, {"id": name, "private": hub.private[name], "sha": COMMIT})
        if content := hub.files.get("/".join(parts[:2]), {}).get(parts[-1]):
            return self.reply(200, content, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(content).hexdigest()})
        code = "EntryNotFound" if hub.files.get("/".join(parts[:2])) else "RepoNotFound"
        self.reply(404, {"error": "Not found"}, {"X-Error-Code": code})

    do_HEAD = do_GET

    def do_POST(self):
        body, hub = self.rfile.read(int(self.headers["Content-Length"])), self.server
        name = "/".join(self.path.split("/")[3:5])
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            self.reply(401, {"error": f"Invalid credentials: {self.headers['Authorization']}"})
        elif self.path == "/api/repos/create":
            asked = json.loads(body)
            status = 409 if (name := f"{asked['organization']}/{asked['name']}") in hub.private else 200
            hub.private.setdefault(name, asked.get("visibility") == "private" or bool(asked.get("private")))
            self.reply(status, {"url": f"{hub.url}/{name}"})
        elif "/preupload/" in self.path:
            files = [
                {"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in json.loads(body)["files"]
            ]
            self.reply(200, {"files": files})
        elif "/commit/" in self.path:
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            hub.files[name] |= {file["path"]: base64.b64decode(file["content"]) for file in files}
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "deletedFile":
                    del hub.files[name][line["value"]["path"]]
            self.reply(200, {"commitUrl": f"{hub.url}/{name}/commit/{COMMIT}", "commitOid": COMMIT})
        else:
            self.reply(200 if self.path == "/api/validate-yaml" else 404, {})

    def reply(self, status, body, headers=None):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    def log_message(self, *_):
        pass


def _only_to(address, resolve, host, port, *rest, **options):
    assert (host, port) == address, "a request was about to leave the test"
    return resolve(host, port, *rest, **options)


@contextmanager
def hub():
    with TemporaryDirectory() as cache, serving(Handler, cache) as server, pytest.MonkeyPatch.context() as patch:
        server.url, server.files, server.private = constants.ENDPOINT, defaultdict(dict), {}
        patch.setattr(socket, "getaddrinfo", partial(_only_to, server.server_address, socket.getaddrinfo))
        patch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
        patch.setenv("HF_TOKEN", TOKEN)
        yield server
