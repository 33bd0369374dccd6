"""Generates greedily with llama.cpp's server, which gets all the prompts at once and has a slot for each."""

import contextlib
import http.client
import json
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Any


def main(given: Path, output: Path, program: str, gguf: str, threads: str) -> None:
    work = json.loads(given.read_text())
    prompts, new_tokens = work["prompts"], work["keys"]["max_new_tokens"]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    context = len(prompts) * (max(map(len, prompts)) + new_tokens + 1)
    options = f"--offline --no-webui --host 127.0.0.1 --port {port} --threads {threads} --parallel {len(prompts)}"
    options += f" --ctx-size {context} --cache-ram 0 --log-verbosity 1"
    options += " --flash-attn on --kv-unified"  # the fastest setting, with its default KV cache of 16 bits
    search = {"n_predict": new_tokens, "ignore_eos": True, "samplers": ["top_k"], "top_k": 1, "return_tokens": True}
    with subprocess.Popen([program, "--model", gguf, *options.split()]) as server:
        try:
            _wait_for(server, port)
            print("start", flush=True)
            found = _ask(port, "POST", "/completion", {"prompt": prompts} | search)
            print("done", flush=True)
        finally:
            server.kill()
    found = sorted(found, key=lambda each: each["index"]) if len(prompts) > 1 else [found]
    output.write_text(json.dumps([each["tokens"] for each in found]))


def _wait_for(server: subprocess.Popen[bytes], port: int) -> None:
    while server.poll() is None:
        with contextlib.suppress(ConnectionError):
            if _ask(port, "GET", "/health").get("status") == "ok":
                return
        time.sleep(0.1)
    sys.exit("llama-server has ended without loading the model.")


def _ask(port: int, method: str, path: str, body: object = None) -> Any:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request(method, path, body and json.dumps(body))
        return json.load(connection.getresponse())


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), *sys.argv[3:])
