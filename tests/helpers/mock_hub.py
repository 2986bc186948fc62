"""As much of the Hugging Face Hub as publishing and loading a kernel need, on loopback. Large files go by Git LFS."""

import base64
import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

TOKEN = "hf_mock"
REPO = r"(?P<repo>[^/]+/[^/]+)"


class Refusal(Exception):
    """Holds a status and the Hub's error code."""


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.branches, self.commits, self.large_files, self.writes = {}, {}, {}, []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def environment(self, home, token=TOKEN):
        """For a process that knows no other Hub, cache, token or local kernel."""
        kept = {k: v for k, v in os.environ.items() if not re.search("^(HF_|HUGGING)|KERNELS|PROXY$", k.upper())}
        own = {"HF_ENDPOINT": self.url, "HF_HOME": str(home), "HF_HUB_DISABLE_XET": "1"}
        return kept | own | {"HF_HUB_DISABLE_TELEMETRY": "1"} | ({"HF_TOKEN": token} if token else {})

    def commit(self, repo, branch, files):
        sha = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[sha], self.branches.setdefault(repo, {})[branch] = files, sha
        return sha

    def heads(self, repo):
        if repo not in self.branches:
            raise Refusal(404, "RepoNotFound")
        return self.branches[repo]

    def sha(self, repo, revision):
        sha = self.heads(repo).get(revision, revision)
        if sha not in self.commits:
            raise Refusal(404, "RevisionNotFound")
        return sha

    def files(self, repo, revision):
        return self.commits[self.sha(repo, revision)]


def blob_id(content):
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def create(self):
        request = json.loads(self.body)
        repo = f"{request['organization']}/{request['name']}"
        assert request["type"] == "kernel"
        if repo not in self.server.branches:
            self.server.commit(repo, "main", {".gitattributes": b"*.so filter=lfs"})
        return {"url": f"{self.server.url}/kernels/{repo}"}

    def branch(self, repo, name):
        heads = self.server.heads(repo)
        if name in heads:
            raise Refusal(409, "Conflict")
        heads[name] = heads["main"]
        return {}

    def preupload(self, repo, revision):
        stored = self.server.files(repo, revision)
        return {
            "files": [
                {"path": path, "uploadMode": "lfs" if path.endswith(".so") else "regular", "shouldIgnore": False}
                | ({"oid": blob_id(stored[path])} if path in stored else {})
                for path in (x["path"] for x in json.loads(self.body)["files"])
            ]
        }

    def large_batch(self, repo):
        objects = json.loads(self.body)["objects"]
        return {
            "objects": [x | {"actions": {"upload": {"href": f"{self.server.url}/lfs/{x['oid']}"}}} for x in objects]
        }

    def large_upload(self, oid):
        assert hashlib.sha256(self.body).hexdigest() == oid
        self.server.large_files[oid] = self.body
        return {}

    def commit(self, repo, branch):
        files = dict(self.server.files(repo, branch))
        for line in map(json.loads, self.body.splitlines()[1:]):
            kind, value = line["key"], line["value"]
            if kind == "deletedFile":
                del files[value["path"]]
            elif kind == "lfsFile":
                files[value["path"]] = self.server.large_files[value["oid"]]
            else:
                files[value["path"]] = base64.b64decode(value["content"])
        sha = self.server.commit(repo, branch, files)
        return {"commitOid": sha, "commitUrl": f"{self.server.url}/kernels/{repo}/commit/{sha}"}

    def refs(self, repo):
        heads = self.server.heads(repo).items()
        return {
            "branches": [{"name": x, "ref": f"refs/heads/{x}", "targetCommit": sha} for x, sha in heads],
            "tags": [],
            "converts": [],
        }

    def info(self, repo, revision):
        siblings = [{"rfilename": path} for path in self.server.files(repo, revision)]
        return {"id": repo, "sha": self.server.sha(repo, revision), "siblings": siblings}

    def tree(self, repo, revision, folder):
        prefix, entries = f"{folder}/" if folder else "", {}
        recursive = self.query.get("recursive", [""])[0].lower() == "true"
        for path, content in self.server.files(repo, revision).items():
            child, deeper, _ = path.removeprefix(prefix).partition("/")
            if path.startswith(prefix) and deeper and not recursive:
                entries[child] = {"type": "directory", "path": prefix + child, "oid": "0" * 40}
            elif path.startswith(prefix):
                entries[path] = {"type": "file", "path": path, "oid": blob_id(content), "size": len(content)}
        return list(entries.values())

    def download(self, repo, revision, path):
        content = self.server.files(repo, revision).get(path)
        self.extra["X-Repo-Commit"] = self.server.sha(repo, revision)
        if content is None:
            raise Refusal(404, "EntryNotFound")
        self.extra["ETag"] = f'"{blob_id(content)}"'
        return content

    ROUTES = (
        ("POST", "/api/repos/create", create),
        ("POST", "/api/validate-yaml", lambda self: {}),
        ("POST", f"/api/kernels/{REPO}/branch/(?P<name>.+)", branch),
        ("POST", f"/api/kernels/{REPO}/preupload/(?P<revision>.+)", preupload),
        ("POST", f"/kernels/{REPO}.git/info/lfs/objects/batch", large_batch),
        ("PUT", "/lfs/(?P<oid>.+)", large_upload),
        ("POST", f"/api/kernels/{REPO}/commit/(?P<branch>.+)", commit),
        ("GET", f"/api/kernels/{REPO}/refs", refs),
        ("GET", f"/api/kernels/{REPO}/revision/(?P<revision>.+)", info),
        ("GET", f"/api/kernels/{REPO}/tree/(?P<revision>[^/]+)/?(?P<folder>.*)", tree),
        ("GET", f"/kernels/{REPO}/resolve/(?P<revision>[^/]+)/(?P<path>.+)", download),
    )

    def route(self, path):
        if self.command in ("POST", "PUT"):
            self.server.writes.append(path)
        if self.command == "POST" and self.headers["Authorization"] != f"Bearer {TOKEN}":
            raise Refusal(401, "Unauthorized")
        for method, pattern, action in self.ROUTES:
            if self.command.replace("HEAD", "GET") == method and (found := re.fullmatch(pattern, path)):
                return action(self, **{name: unquote(value) for name, value in found.groupdict().items()})
        raise Refusal(404, "NoSuchRoute")

    def answer(self):
        url, status, self.extra = urlsplit(self.path), 200, {}
        self.body, self.query = self.rfile.read(int(self.headers["Content-Length"] or 0)), parse_qs(url.query)
        try:
            result = self.route(url.path)
        except Refusal as refusal:
            status, self.extra["X-Error-Code"] = refusal.args
            result = {"error": refusal.args[1]}
        content = result if isinstance(result, bytes) else json.dumps(result).encode()
        self.send_response(status)
        for header in {"Content-Length": len(content), **self.extra}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    do_GET = do_HEAD = do_POST = do_PUT = answer

    def log_message(self, *arguments):
        pass
