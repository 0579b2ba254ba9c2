"""Servers on loopback that answer the real clients of the Hugging Face hub and of W&B, and can fail or stall."""

import gzip
import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


class StandIn:
    """`fault(path)` gives None for an answer, "stall" for none, "drop" for a closed connection, or a status."""

    def __init__(self):
        self.fault = lambda path: None
        self.requests, self.faults = [], 0
        self._stalls = threading.Event()

    def fail(self, fault, times=10**9, only=""):
        left = iter(range(times))
        self.fault = lambda path: fault if only in path and next(left, None) is not None else None

    def recover(self):
        self.fault = lambda path: None
        stalls, self._stalls = self._stalls, threading.Event()
        stalls.set()

    @contextmanager
    def serving(self):
        own = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
                own.requests.append((path := unquote(self.path.partition("?")[0]), body))
                stalls, fault = own._stalls, own.fault(path)
                own.faults += bool(fault)
                if fault == "stall":
                    stalls.wait()
                if isinstance(fault, str):
                    return
                status, headers, content = (fault, {}, b"{}") if fault else own.answer(path, body)
                content = content if isinstance(content, bytes) else json.dumps(content).encode()
                with suppress(ConnectionError):
                    self.send_response(status)
                    for name, value in (headers | {"Content-Length": len(content)}).items():
                        self.send_header(name, value)
                    self.end_headers()
                    self.wfile.write(b"" if self.command == "HEAD" else content)

            do_HEAD = do_POST = do_PUT = do_GET

            def log_message(self, *_):
                pass

        with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
            self.url = f"http://127.0.0.1:{server.server_port}"
            threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
            try:
                yield self
            finally:
                self.recover()
                server.shutdown()


def _hash(data):
    return hashlib.sha1(data).hexdigest()


class Hub(StandIn):
    def __init__(self):
        super().__init__()
        self.repositories = {}

    def push(self, name, files):
        """Takes a folder or bytes by name, and returns the commit that `main` now is."""
        if not isinstance(files, dict):
            files = {str(path.relative_to(files)): path.read_bytes() for path in files.rglob("*") if path.is_file()}
        commit = _hash(b"".join(files.values()))
        self.repositories.setdefault(name, {}).update({commit: (commit, files), "main": (commit, files)})
        return commit

    def answer(self, path, body):
        pattern = r"(?:/api)?(?:/models|/datasets)?/([^/]+/[^/]+)(?:/([\w-]+)/([^/]+)/?(.*))?"
        if not (match := re.fullmatch(pattern, path)) or match[1] not in self.repositories:
            return 401, {"X-Error-Code": "RepoNotFound"}, {}
        name, action, revision, file = match.groups()
        if (revision or "main") not in self.repositories[name]:
            return 404, {"X-Error-Code": "RevisionNotFound"}, {}
        commit, files = self.repositories[name][revision or "main"]
        if action in (None, "revision"):
            return 200, {}, {"id": name, "sha": commit, "siblings": [{"rfilename": own} for own in files]}
        listing = [{"type": "file", "path": own, "size": len(data), "oid": _hash(data)} for own, data in files.items()]
        if action == "resolve" and file in files:
            return 200, {"X-Repo-Commit": commit, "ETag": f'"{_hash(files[file])}"'}, files[file]
        if action != "resolve" and (listing := [entry for entry in listing if entry["path"].startswith(file)]):
            return 200, {}, listing
        return 404, {"X-Repo-Commit": commit, "X-Error-Code": "EntryNotFound"}, {}


class Wandb(StandIn):
    """It keeps one run."""

    def __init__(self):
        super().__init__()
        self.history, self.run = {}, None

    @property
    def steps(self):
        return [record["step"] for _, record in sorted(self.history.items())]

    def answer(self, path, body):
        if path.endswith("/file_stream"):
            if part := (json.loads(body).get("files") or {}).get("wandb-history.jsonl"):
                self.history |= dict(enumerate(map(json.loads, part["content"]), part["offset"]))
            return 200, {}, {}
        if path != "/graphql":
            return 200, {}, {}
        query, variables = (json.loads(body).get(key) for key in ("query", "variables"))
        if "upsertBucket" in query:
            project = {"id": "1", "name": "test", "entity": {"id": "1", "name": "team"}}
            self.run = self.run or {"id": "1", "name": variables["name"], "displayName": "run", "project": project}
            return 200, {}, {"data": {"upsertBucket": {"bucket": self.run, "inserted": True}}}
        if "RunResumeStatus" in query:
            last = json.dumps(self.history[max(self.history)] if self.history else {})
            state = {"historyLineCount": len(self.history), "eventsLineCount": 0, "logLineCount": 0, "config": "{}"}
            state |= {"summaryMetrics": last, "historyTail": json.dumps([last]), "eventsTail": "[]"}
            run = self.run and self.run | state | {"wandbConfig": '{"t": 1}'}
            return 200, {}, {"data": {"model": {"id": "1", "name": "test", "bucket": run}}}
        if "createRunFiles" in query:
            files = [{"name": name, "uploadUrl": f"{self.url}/upload/{name}"} for name in variables["files"]]
            return 200, {}, {"data": {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}}
        return 200, {}, {"data": {"viewer": {"id": "1", "entity": "team", "username": "me", "flags": "{}"}}}
