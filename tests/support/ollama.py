"""A real Ollama server, in a network namespace of its own that has only loopback."""

import contextlib
import ctypes
import http.client
import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.support.processes import eventually
from tests.support.shared import CHECKOUT

_PORT = 11434
_CLONE_NEWNET = 0x40000000


class Ollama:
    """A client. Its requests and commands start from one thread, which alone is in the server's namespace."""

    def __init__(self, program, environment, thread):
        self._program, self._environment, self._thread = program, environment, thread

    def create(self, name, modelfile):
        """Runs `ollama create NAME -f Modelfile`."""
        command = [self._program, "create", name, "-f", str(modelfile)]
        options = {"env": self._environment, "capture_output": True, "text": True}
        done = self._thread.submit(subprocess.run, command, **options).result()
        assert done.returncode == 0, done.stderr[-500:]

    def post(self, path, **body):
        return self._thread.submit(_post, path, body).result()

    def chat(self, model, messages, tools=None, **fields):
        """Sends a chat that is spelt as transformers spells it."""
        messages = [_spelt_for_ollama(message) for message in messages]
        return self.post("/api/chat", model=model, messages=messages, tools=tools, stream=False, **fields)

    def prompt(self, model, messages, tools=None, **fields):
        """Returns the prompt that Ollama writes for a chat, or its error."""
        answer = self.chat(model, messages, tools, _debug_render_only=True, truncate=False, **fields)
        return answer.get("error") or answer["_debug_info"]["rendered_template"]


@contextlib.contextmanager
def running_ollama(home):
    tools = Path(os.environ.get("PODTRAIN_TOOLS", CHECKOUT / ".tools"))
    if not (program := shutil.which("ollama", path=tools / "ollama/bin")):
        pytest.skip("Ollama is not installed; tests/install-ollama installs it")
    if os.geteuid() != 0:
        pytest.skip("a network namespace needs root")
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), "OLLAMA_MODELS": str(home / "models")}
    environment |= {"OLLAMA_HOST": f"127.0.0.1:{_PORT}", "OLLAMA_NO_CLOUD": "1", "OLLAMA_MAX_LOADED_MODELS": "1"}
    command = ["unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$0" serve', program]
    with (home / "log").open("w") as log, subprocess.Popen(command, env=environment, stdout=log, stderr=log) as server:
        try:
            eventually(lambda: server.poll() is not None or "Listening on" in (home / "log").read_text())
            assert server.poll() is None, (home / "log").read_text()
            with ThreadPoolExecutor(1, initializer=_enter_network_of, initargs=[server.pid]) as thread:
                yield Ollama(program, environment, thread)
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                for process in psutil.Process(server.pid).children(recursive=True):
                    process.kill()
            server.kill()


def _enter_network_of(pid):
    with Path(f"/proc/{pid}/ns/net").open() as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) == 0


def _post(path, body):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", _PORT, timeout=300)) as connection:
        connection.request("POST", path, json.dumps(body))
        return json.load(connection.getresponse())


def _spelt_for_ollama(message):
    names = {"reasoning_content": "thinking", "name": "tool_name"}
    return {names.get(key, key): value for key, value in message.items()}


def as_prediction(answer):
    """Returns an answer of /api/chat with the fields of `podtrain predict`, and its texts stripped."""
    message = answer["message"]
    functions = [call["function"] for call in message.get("tool_calls", ())]
    calls = [{"type": "function", "function": {key: each[key] for key in ("name", "arguments")}} for each in functions]
    fields = {"prediction": message["content"].strip(), "reasoning": message.get("thinking", "").strip() or None}
    return fields | {"tool_calls": calls, "finish_reason": answer["done_reason"]}


def comparable(prediction):
    fields = {"prediction": prediction["prediction"].strip(), "reasoning": prediction.get("reasoning")}
    return fields | {"tool_calls": prediction.get("tool_calls", []), "finish_reason": prediction["finish_reason"]}
