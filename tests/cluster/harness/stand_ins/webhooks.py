"""Stand-ins for the validating webhooks that Trainer 2.3.0 and Kueue 0.19.2 have for TrainJobs.

The real API server calls them. Of all that the real ones check, they check only that the runtime is in their cache.
"""

import base64
import contextlib
import json
import ssl
import subprocess
import threading
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from launcher.cluster.client import Kubernetes, Rejected
from launcher.manifests.resources import TRAINJOB, Manifest
from tests.cluster.harness.polling import eventually
from tests.cluster.harness.stand_ins.trainer import RuntimeCache

TRAINER, KUEUE, POLICY = "validator.trainjob.trainer.kubeflow.org", "vtrainjob.kb.io", "policy.example.test"
_REFUSALS = {
    TRAINER: 'spec.runtimeRef: Invalid value: {{"name":"{name}"}}: TrainingRuntime.trainer.kubeflow.org "{name}" '
    "not found: specified trainingRuntime must be created before the TrainJob is created",
    KUEUE: "runtime '{name}' not found",
}
_CONFIGURATIONS = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations"
_HEAD_START_SECONDS = 0.3


class Webhooks(ThreadingHTTPServer):
    """Serves both webhooks, and a third that stands for a site's own policy."""

    def __init__(self, cache: RuntimeCache) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.cache = cache
        self.reset()

    def reset(self) -> None:
        self.cache.lag = 0
        self.first = TRAINER
        """The webhook whose refusal arrives first, and so is the one that the API server passes on."""
        self.refusals = dict(_REFUSALS)
        """What each webhook says when it finds no runtime."""
        self.policy_refusal: str | None = None
        """If set, the site's webhook refuses every TrainJob with it, and the other two are silent."""
        self.refused: list[tuple[str, str, bool]] = []
        """The operation, the TrainJob's name, and whether it was a dry run, for each refusal by `first`."""

    def judge(self, webhook: str, request: Manifest) -> str | None:
        """Returns the reason for refusing a request, if there is one."""
        trainjob = request["object"]
        if webhook == POLICY:
            return self.policy_refusal
        if self.cache.runtime_of(trainjob) or self.policy_refusal:
            return None
        if webhook == self.first:
            self.refused.append((request["operation"], request["name"], request["dryRun"]))
        else:
            time.sleep(_HEAD_START_SECONDS)
        return self.refusals[webhook].format(name=trainjob["spec"]["runtimeRef"]["name"])


class _Handler(BaseHTTPRequestHandler):
    server: Webhooks

    def do_POST(self) -> None:
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request = review.pop("request")
        refusal = self.server.judge(self.path[1:].partition("?")[0], request)
        review["response"] = {"uid": request["uid"], "allowed": refusal is None}
        if refusal:
            review["response"]["status"] = {"code": 403, "reason": "Forbidden", "message": refusal}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content := json.dumps(review).encode())))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments: object) -> None:
        pass


@contextlib.contextmanager
def running_webhooks(cache: RuntimeCache, folder: Path) -> Iterator[Webhooks]:
    """Serves the webhooks on loopback, and registers them with an API server on this machine."""
    certificate, key = folder / "webhooks.crt", folder / "webhooks.key"
    options = "-x509 -newkey rsa:2048 -nodes -subj /CN=webhooks -addext subjectAltName=IP:127.0.0.1"
    command = ["openssl", "req", *options.split(), "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with Webhooks(cache) as server, contextlib.ExitStack() as cleanup:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        cleanup.callback(server.shutdown)
        # The API server learns of them in this order, so all are in force once the last one is.
        for name in (POLICY, KUEUE, TRAINER):
            configuration = _configuration(name, f"https://127.0.0.1:{server.server_port}/{name}", certificate)
            cache.cluster.request("POST", _CONFIGURATIONS, configuration)
            cleanup.callback(cache.cluster.request, "DELETE", f"{_CONFIGURATIONS}/{name}")
        eventually(lambda: TRAINER in refusal_without_runtime(cache.cluster), "the webhooks to be in force")
        yield server


def refusal_without_runtime(cluster: Kubernetes) -> str:
    """Returns what the API server says to a dry run of a TrainJob that has no runtime, or "" if it accepts it."""
    reference = {"kind": "TrainingRuntime", "name": "absent"}
    try:
        cluster.create(TRAINJOB.manifest({"name": "absent"}, {"runtimeRef": reference}), dry_run=True)
    except Rejected as error:
        return str(error)
    return ""


def _configuration(name: str, url: str, certificate: Path) -> Manifest:
    group, version = TRAINJOB.api_version.split("/")
    rule = {"apiGroups": [group], "apiVersions": [version], "resources": [TRAINJOB.plural]}
    webhook = {
        "name": name,
        "clientConfig": {"url": url, "caBundle": base64.b64encode(certificate.read_bytes()).decode()},
        "rules": [rule | {"operations": ["CREATE", "UPDATE"]}],
        "failurePolicy": "Fail",
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
    }
    return {"metadata": {"name": name}, "webhooks": [webhook]}
