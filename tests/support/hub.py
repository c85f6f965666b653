"""A Hugging Face Hub on loopback, and models that have the right files and sizes but cannot be run."""

import hashlib
import json
import random
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

COMMIT = "c0ffee" + "0" * 34
# 32 layers of 8 KV heads of 128: 128 KiB a token in half precision.
CONFIG = {
    "model_type": "llama",
    "hidden_size": 1024,
    "num_hidden_layers": 32,
    "num_attention_heads": 8,
    "max_position_embeddings": 4096,
    "vocab_size": 1000,
}


def model_files(size=2**20, **config):
    return {
        "config.json": json.dumps(CONFIG | config).encode(),
        "tokenizer.json": b"{}",
        "model.safetensors": random.Random(size).randbytes(size),
    }


def model_folder(folder, size=1, **config):
    """Its weights are a sparse file, so any size is free."""
    folder.mkdir(parents=True)
    for name, content in model_files(0, **config).items():
        (folder / name).write_bytes(content)
    with (folder / "model.safetensors").open("wb") as file:
        file.truncate(size)
    return folder


class Hub:
    """Use it in a `with`, and give `variables` to the command."""

    def __init__(self):
        self.repos = {}
        self.claimed = {}  # By repository: a size of model.safetensors to list in place of the true one.
        self.gated = set()
        self.requests = []
        self.weights_sent = 0
        self.send = lambda stream, content: stream.write(content)  # Of weights. Replace it to spoil a download.
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.variables = {"HF_ENDPOINT": f"http://127.0.0.1:{self._server.server_port}", "HF_HUB_OFFLINE": None}

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server.hub, urlsplit(self.path).path
        hub.requests.append(path)
        repo, rest = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(.*)", path).groups()
        if repo not in hub.repos:
            self._answer(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        elif not rest:
            self._answer(200, json.dumps({"id": repo, "sha": COMMIT}).encode())
        elif rest.startswith("/tree/"):
            sizes = {name: len(content) for name, content in hub.repos[repo].items()}
            sizes |= {"model.safetensors": hub.claimed[repo]} if repo in hub.claimed else {}
            tree = [{"type": "file", "path": name, "size": size, "oid": COMMIT} for name, size in sizes.items()]
            self._answer(200, json.dumps(tree).encode())
        elif repo in hub.gated:
            self._answer(403, b"{}", {"X-Error-Code": "GatedRepo"})
        else:
            self._file(hub, hub.repos[repo][rest.split("/", 3)[3]])

    def do_HEAD(self):
        self.do_GET()

    def _file(self, hub, content):
        headers = {"ETag": f'"{hashlib.sha256(content).hexdigest()}"', "X-Repo-Commit": COMMIT}
        if self.command == "HEAD" or not self.path.endswith(".safetensors"):
            self._answer(200, content, headers)
            return
        rest = content[int(re.search(r"\d+", self.headers.get("Range", "0"))[0]) :]
        self._start(206 if "Range" in self.headers else 200, len(rest), headers)
        hub.weights_sent += hub.send(self.wfile, rest)

    def _answer(self, status, body, headers=None):
        self._start(status, len(body), headers or {})
        if self.command != "HEAD":
            self.wfile.write(body)

    def _start(self, status, length, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": length}).items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *_):
        pass
