"""A Hub with one repository, on this machine, for huggingface_hub's real client to talk to."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants, hf_api

NAME = "owner/model"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        api = re.fullmatch(f"/api/models/{NAME}(?:/(revision|tree)/([^/]+))?/?", path)
        download = re.fullmatch(f"/{NAME}/resolve/([^/]+)/(.+)", path)
        revision = api[2] or "main" if api else download and download[1]
        commit = hub.branches.get(revision, revision)
        if commit not in hub.commits:
            return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        tags = {
            name: hashlib.sha1(name.encode() + data).hexdigest() for name, data in files.items()
        }
        if download:
            if (name := download[2]) in hub.broken:
                return self.reply(403, b"")
            hub.fetched.add(name)
            return self.reply(200, files[name], {"X-Repo-Commit": commit, "ETag": tags[name]})
        listing = [
            {"type": "file", "path": n, "oid": tags[n], "size": len(files[n])} for n in files
        ]
        about = {"id": NAME, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        self.reply(200, json.dumps(listing if api[1] == "tree" else about).encode())

    do_HEAD = do_GET

    def reply(self, status, body, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *arguments):
        pass


class Hub(ThreadingHTTPServer):
    """`fetched` has the files that were asked for, and those in `broken` are refused."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def reset(self, monkeypatch, cache):
        """Empties the Hub, and points the client at it."""
        self.commits, self.branches, self.fetched, self.broken = {}, {}, set(), set()
        address = f"http://127.0.0.1:{self.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(hf_api.api, "endpoint", address)

    def commit(self, files, branch="main"):
        commit = self.branches[branch] = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit] = {
            n: d.encode() if isinstance(d, str) else d for n, d in files.items()
        }
        return commit

    offline = property(fset=lambda self, value: setattr(constants, "HF_HUB_OFFLINE", value))
