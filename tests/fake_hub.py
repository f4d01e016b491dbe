"""A small Hugging Face Hub on this machine: it serves dataset folders and takes uploads."""

import base64
import hashlib
import json
import os
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePath
from urllib.parse import unquote, urlsplit

COMMIT, TOKEN = "a" * 40, "hf_for_the_local_server"


def sha1(content):
    return hashlib.sha1(content).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def answer(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub.requests.append(path)
        if hub.busy(path):
            return self.send({"error": "Too many requests"}, 429)
        if match := re.fullmatch(
            r"(?:/api)?/datasets/[^/]+/([^/]+)(?:/(\w[\w-]*)/([^/]+)/?(.*))?", path
        ):
            return self.dataset(hub.root / match[1], match[2], match[3], match[4], body)
        if path == "/api/validate-yaml":
            return self.send({})
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.send({"error": "Invalid credentials"}, 401)
        if path == "/api/repos/create":
            request = json.loads(body)
            hub.private.setdefault(
                request["name"], request.get("private") or request.get("visibility") == "private"
            )
            return self.send({"url": f"{hub.url}/me/{request['name']}"})
        if "/preupload/" in path:
            files = json.loads(body)["files"]
            return self.send(
                {
                    "files": [
                        {"path": f["path"], "uploadMode": "regular", "shouldIgnore": False}
                        for f in files
                    ]
                }
            )
        if "/commit/" in path:
            files = [
                line["value"]
                for line in map(json.loads, body.splitlines())
                if line["key"] == "file"
            ]
            hub.uploaded |= {file["path"]: base64.b64decode(file["content"]) for file in files}
            return self.send(
                {"commitUrl": f"{hub.url}/me/model/commit/{COMMIT}", "commitOid": COMMIT}
            )
        name = path.split("/")[4]
        return self.send({"id": f"me/{name}", "private": hub.private[name], "sha": COMMIT})

    def dataset(self, folder, action, revision, inner, body):
        """A change to the folder is a new commit. Earlier ones stay in the server's `history`."""
        if not folder.is_dir():
            return self.send({"error": "Repository not found"}, 404, X_Error_Code="RepoNotFound")
        now = {
            str(file.relative_to(folder)): file.read_bytes()
            for file in folder.rglob("*")
            if file.is_file()
        }
        newest = sha1(repr(sorted((name, sha1(content)) for name, content in now.items())).encode())
        self.server.history[newest] = now
        commit = newest if revision in (None, "main") else revision
        if commit not in self.server.history:
            return self.send({"error": "Revision not found"}, 404, X_Error_Code="RevisionNotFound")
        files = self.server.history[commit]
        paths = {*files, *(str(parent) for name in files for parent in PurePath(name).parents[:-1])}

        def entry(name):
            content = files.get(name, b"")
            kind = "file" if name in files else "directory"
            return {"type": kind, "path": name, "size": len(content), "oid": sha1(content)}

        if action in (None, "revision"):
            siblings = [{"rfilename": name} for name in files]
            return self.send({"id": f"me/{folder.name}", "sha": commit, "siblings": siblings})
        if action == "paths-info":
            asked = re.findall(r"paths=([^&]+)", unquote(body.decode()))
            return self.send([entry(name) for name in asked if name in paths])
        if inner and inner not in paths:
            return self.send({"error": "Entry not found"}, 404, X_Error_Code="EntryNotFound")
        if action == "tree":
            depth = None if "recursive=true" in self.path.lower() else 1
            return self.send(
                [entry(name) for name in paths if PurePath(inner) in PurePath(name).parents[:depth]]
            )
        content = files[inner]
        if self.command == "GET":
            self.server.downloaded.append(inner)
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.send(content[int(span[1]) : int(span[2]) + 1], 206)
        return self.send(content, ETag=f'"{sha1(content)}"', X_Repo_Commit=commit)

    do_GET = do_HEAD = do_POST = answer


@contextmanager
def serving(root):
    """Yields the server. Its `environment` points a process at it."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.root, hub.url = root, f"http://127.0.0.1:{hub.server_port}"
        hub.private, hub.uploaded, hub.downloaded = {}, {}, []
        hub.history, hub.requests = {}, []
        hub.busy = lambda path: False  # whether to answer 429
        hub.environment = dict(
            os.environ, HF_ENDPOINT=hub.url, HF_HOME=str(root / "home"), HF_TOKEN=TOKEN
        )
        hub.environment |= {
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        }
        hub.environment |= {"HF_HUB_DISABLE_TELEMETRY": "1"}
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
