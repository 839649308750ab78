"""A Hugging Face hub on loopback. Like the real one, it redirects large files to storage at another address."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from urllib.parse import unquote

MODEL = "owner/model"


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


class MockHub:
    def __init__(self, files):
        self.files = files
        self.commit = "a" * 40
        self.revisions = {"main"}
        self.status = 200  # anything else answers every request
        self.token = None  # required, if set
        self.etag = None  # replaces every file's
        self.honour_ranges = True
        self.storage_limit = None  # bytes of a large file, after which each connection breaks
        self.storage_filter = lambda content: content
        self.downloads = []  # (file, first byte)
        self.storage_headers = []
        self._servers = [self._listen("127.0.0.1", self._answer_hub), self._listen("127.0.0.2", self._answer_storage)]
        self.url, self.storage_url = ("http://{}:{}".format(*server.server_address) for server in self._servers)

    def close(self):
        for server in self._servers:
            server.shutdown()
            server.server_close()

    @staticmethod
    def _listen(host, answer):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                answer(self)

            do_HEAD = do_GET

            def log_message(self, *_):
                pass

        server = ThreadingTCPServer((host, 0), Handler)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        return server

    @staticmethod
    def _send(request, status, body=b"", headers=None, limit=None):
        request.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            request.send_header(name, value)
        request.end_headers()
        if request.command == "GET":
            with contextlib.suppress(ConnectionError):  # the client wanted only a header
                request.wfile.write(body[:limit])

    def _answer_hub(self, request):
        path = unquote(request.path)
        if self.status != 200:
            return self._send(request, self.status)
        if self.token and request.headers["Authorization"] != f"Bearer {self.token}":
            return self._send(request, 401)
        revisions = self.revisions | {self.commit}
        if path in (f"/api/models/{MODEL}/revision/{revision}" for revision in revisions):
            listing = {"id": MODEL, "sha": self.commit, "siblings": [{"rfilename": name} for name in self.files]}
            return self._send(request, 200, json.dumps(listing).encode())
        revision, _, name = path.removeprefix(f"/{MODEL}/resolve/").partition("/")
        if revision not in revisions or name not in self.files:
            return self._send(request, 404)

        content, headers = self.files[name], {"X-Repo-Commit": self.commit}
        if name.endswith((".safetensors", ".gguf")):
            headers["X-Linked-Etag"] = f'"{self.etag or hashlib.sha256(content).hexdigest()}"'
            headers |= {"X-Linked-Size": len(content), "Location": f"{self.storage_url}/{name}"}
            return self._send(request, 302, headers=headers)
        if request.command == "GET":
            self.downloads.append((name, 0))
        headers["ETag"] = f'W/"{self.etag or hashlib.sha1(content).hexdigest()}"'
        return self._send(request, 200, content, headers)

    def _answer_storage(self, request):
        self.storage_headers.append(request.headers)
        if request.command == "HEAD":
            return self._send(request, 403)
        name = request.path[1:]
        content = self.storage_filter(self.files[name])
        first = int((request.headers["Range"] or "bytes=0-")[6:-1]) if self.honour_ranges else 0
        self.downloads.append((name, first))
        headers = {"Content-Range": f"bytes {first}-{len(content) - 1}/{len(content)}"} if first else {}
        return self._send(request, 206 if first else 200, content[first:], headers, self.storage_limit)
