"""A stand-in for the Hugging Face hub on loopback. It serves models and data sets, counts requests and can fail."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c0" * 20
DROP = "drop"
"""In place of a status: the connection is closed with no answer."""
_REQUEST = re.compile(
    r"(/api)?(?:/(models|datasets))?/([^/]+/[^/]+)(?:/(resolve|tree|revision)/(refs/\w+/\w+|[^/]+)/?(.*))?"
)


class StandInHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.models = {}
        self.data_sets = {}
        self.requests = []
        self.fault = lambda method, path: None
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def publish(self, name, folder, branch="main"):
        """Moves a data set's branch to a new commit with the folder's files, and returns that commit."""
        commit = hashlib.sha1(str(folder).encode()).hexdigest()
        self.data_sets.setdefault(name, {}).update(dict.fromkeys((branch, commit), (commit, folder)))
        return commit

    def downloads(self):
        return sorted(
            path.partition("/resolve/")[2].partition("/")[2]
            for method, path in self.requests
            if method == "GET" and "/resolve/" in path
        )

    def api_calls(self):
        return [path for _, path in self.requests if path.startswith(("/api/models", "/api/datasets"))]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append((self.command, path))
        if status := self.server.fault(self.command, path):
            return None if status == DROP else self._answer(status)
        match = _REQUEST.fullmatch(path)
        is_api, kind, name, verb, revision, file = match.groups() if match else [None] * 6
        models = {each: dict.fromkeys(("main", COMMIT), (COMMIT, at)) for each, at in self.server.models.items()}
        revisions = (self.server.data_sets if kind == "datasets" else models).get(name)
        if revisions is None:
            return self._answer(404, {"X-Error-Code": "RepoNotFound"})
        if (revision or "main") not in revisions:
            return self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        commit, folder = revisions[revision or "main"]
        files = {each.relative_to(folder).as_posix(): each for each in folder.rglob("*") if each.is_file()}
        if is_api and not file:
            tree = [
                {"type": "file", "path": n, "size": each.stat().st_size, "oid": commit} for n, each in files.items()
            ]
            facts = {"id": name, "sha": commit, "siblings": [{"rfilename": each} for each in files]}
            return self._answer(200, body=json.dumps(tree if verb == "tree" else facts).encode())
        if file not in files:
            return self._answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        body = files[file].read_bytes()
        return self._answer(200, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(body).hexdigest()}"'}, body)

    do_HEAD = do_POST = do_GET

    def _answer(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass
