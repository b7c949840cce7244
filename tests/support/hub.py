"""A stand-in for the Hugging Face Hub, on loopback, with the answers that its client relies on."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

NAME = "someone/model"
TOKEN = "hf_accepted"

_API = re.compile(r"/api/models/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+)(?:/(.+))?)?")
_FILE = re.compile(r"/([^/]+/[^/]+)/(resolve)/([^/]+)/(.+)")


class Hub(ThreadingHTTPServer):
    """Holds one repository, `NAME`. As on the Hub, a gated one lists its files to anybody."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}
        self.refs = {}
        self.fetched = []
        self.gated = False
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def publish(self, folder, ref="main"):
        """Returns the new commit."""
        commit = hashlib.sha1(bytes([len(self.commits)])).hexdigest()
        paths = (path for path in folder.rglob("*") if path.is_file())
        self.commits[commit] = {p.relative_to(folder).as_posix(): p.read_bytes() for p in paths}
        self.refs[ref] = commit
        return commit

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        path = urlsplit(self.path).path
        match = _API.fullmatch(path) or _FILE.fullmatch(path)
        if not match or match[1] != NAME:
            return self._refuse(401, "RepoNotFound")
        revision = unquote(match[3] or "main")
        file = unquote(match[4] or "")
        if (commit := hub.refs.get(revision, revision)) not in hub.commits:
            return self._refuse(404, "RevisionNotFound")
        files = hub.commits[commit]
        if match[2] == "resolve":
            return self._send_file(commit, file)
        if match[2] == "tree":
            answer = [
                {"type": "file", "path": name, "size": len(data), "oid": _oid(data)}
                for name, data in files.items()
                if name.startswith(file)
            ]
        else:
            answer = {"id": NAME, "sha": commit, "siblings": [{"rfilename": n} for n in files]}
        return self._send(200, json.dumps(answer).encode(), {})

    do_HEAD = do_GET

    def _send_file(self, commit, file):
        hub = self.server
        given = self.headers["Authorization"]
        if hub.gated and given != f"Bearer {TOKEN}":
            return self._refuse(403 if given else 401, "GatedRepo")
        if (data := hub.commits[commit].get(file)) is None:
            return self._send(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if self.command == "GET":
            hub.fetched.append(file)
        return self._send(200, data, {"X-Repo-Commit": commit, "ETag": f'"{_oid(data)}"'})

    def _refuse(self, status, code):
        self._send(status, b"", {"X-Error-Code": code})

    def _send(self, status, body, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _oid(data):
    return hashlib.sha1(data).hexdigest()
