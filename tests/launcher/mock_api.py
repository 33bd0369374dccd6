"""Parts of the mock API servers in conftest.py."""

import json
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl, urlsplit

TOKEN = "not-for-messages"
STAMP = "2026-01-01T00:00:00Z"


def pod(name, state=None, phase="Running"):
    index = {"batch.kubernetes.io/job-completion-index": "0"}
    return {
        "metadata": {"name": name, "uid": name, "creationTimestamp": STAMP, "annotations": index},
        "spec": {},
        "status": {"phase": phase, "containerStatuses": [{"name": "pytorch", "state": state or {"running": {}}}]},
    }


class JobHandler(BaseHTTPRequestHandler):
    """Serves one job, and one pod a page. `server.faults` befall the next requests for a later page or a log."""

    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        query, last = dict(parse_qsl(url.query)), url.path.rpartition("/")[2]
        server.on_request(last)
        fault = server.faults.pop(0) if server.faults and ("continue" in query or last == "log") else None
        status, body = 404, {}
        if fault == 410:
            status, body = 410, {"message": "The provided continue parameter is too old"}
        elif last == "line":
            status, body = 200, server.job
        elif last in server.others:
            status, body = server.others[last]
        elif last == "log":
            status, body = 200, server.logs[url.path.split("/")[-2]]
        elif last == "pods":
            start = int(query.get("continue", 0))
            end = start + 1 if "limit" in query else len(server.pods)
            more = {"continue": str(end)} if end < len(server.pods) else {}
            status, body = 200, {"metadata": more, "items": server.pods[start:end]}
        content = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content[: len(content) // 2] if fault == "drop" else content)

    def do_PATCH(self):
        """Notes a change in `server.changes`, and applies none."""
        self.server.changes.append((self.command, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"{}")

    do_DELETE = do_PATCH

    def log_message(self, *arguments):
        pass
