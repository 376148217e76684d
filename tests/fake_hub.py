"""The subset of the Hub's HTTP API that `huggingface_hub` uses to push and download, served on loopback."""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

WRITE_TOKEN, READ_TOKEN = "hf_fakewritetoken", "hf_fakereadtoken"
LFS_SUFFIXES = (".safetensors", ".pt")


@dataclass
class Repository:
    private: bool
    branches: dict = field(default_factory=lambda: {"main": {}})
    commits: list = field(default_factory=list)  # the files after each commit

    @property
    def files(self):
        return self.branches["main"]


def compute_commit_hash(files):
    return hashlib.sha1(repr(sorted((name, hash(content)) for name, content in files.items())).encode()).hexdigest()


def describe_file(repository, path, content):
    """Return the file's entry in a tree listing. The ID of its last commit is the index of that commit."""
    index = max((index + 1 for index, files in enumerate(repository.commits) if files.get(path) != content), default=0)
    entry = {"type": "file", "path": path, "size": len(content), "oid": "0"}
    entry["lastCommit"] = {"id": str(index), "title": "", "date": "2020-01-01T00:00:00.000Z"}
    if path.endswith(LFS_SUFFIXES):
        entry["lfs"] = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 130}
    return entry


class FakeHub(ThreadingHTTPServer):
    def __init__(self, url):
        super().__init__(("127.0.0.1", urlsplit(url).port), HubRequestHandler)
        self.url = url
        self.repositories, self.blobs = {}, {}
        self.failure_mode = None  # "reject" or "disconnect": how commit requests fail
        self.transient_errors = {}  # by a part of the request path: the (status, headers) of the next responses
        self.card_errors = []  # the reasons for which a card is rejected
        self.before_commit = None  # called once, between the transfer of the files and the commit
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()


class HubRequestHandler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def send_content(self, content, status=200, **headers):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(content)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def send_hub_error(self, status, message, code=""):
        self.send_content({"error": message}, status, X_Error_Message=message, X_Error_Code=code)

    def read_body(self):
        if "chunked" not in self.headers.get("Transfer-Encoding", ""):
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        content = b""
        while size := int(self.rfile.readline(), 16):
            content += self.rfile.read(size + 2)[:-2]
        return content

    def handle_api_request(self):
        path, body, hub = unquote(urlsplit(self.path).path), self.read_body(), self.server
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if path.startswith("/blobs/"):
            hub.blobs[path[7:]] = body
            return self.send_content({})
        for path_part, responses in hub.transient_errors.items():
            if path_part in path and responses:
                status, headers = responses.pop(0)
                return self.send_content(b"<html>Try again</html>", status, Content_Type="text/html", **headers)
        if path == "/api/validate-yaml":
            errors = [{"message": message} for message in hub.card_errors]
            return self.send_content({"errors": errors}, 400 if errors else 200)
        if (self.command == "POST" or path.endswith("/write")) and token != WRITE_TOKEN:
            return self.send_hub_error(403 if token == READ_TOKEN else 401, "This token has no write access")
        if path == "/api/repos/create":
            request = json.loads(body)
            name = f"{request['organization'] or 'tester'}/{request['name']}"
            status = 409 if name in hub.repositories else 200
            hub.repositories.setdefault(name, Repository(request.get("visibility") == "private"))
            return self.send_content({"url": f"{hub.url}/{name}"}, status)
        match = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+?)(?:\.git)?(?:/([^/]+)(?:/([^/]+)(?:/(.*))?)?)?", path)
        repository = match and hub.repositories.get(match[1])
        if not repository or (repository.private and token not in (READ_TOKEN, WRITE_TOKEN)):
            return self.send_hub_error(404, "No such repository", "RepoNotFound")
        return self.handle_repository_request(repository, body, *match.groups())

    def handle_repository_request(self, repository, body, name, action, revision, file):
        hub = self.server
        files_by_commit = {
            compute_commit_hash(files): files for files in [*repository.commits, *repository.branches.values()]
        }
        revisions = files_by_commit | repository.branches
        if action in ("revision", "tree", "commit") and revision not in revisions:
            return self.send_hub_error(404, "No such revision", "RevisionNotFound")
        files = revisions.get(revision, repository.files)
        if action in (None, "revision", "auth-check"):
            siblings = [{"rfilename": path} for path in files]
            self.send_content(
                {"id": name, "private": repository.private, "sha": compute_commit_hash(files), "siblings": siblings}
            )
        elif action == "tree":
            paths = [path for path in files if path.startswith(file or "")]
            self.send_content([describe_file(repository, path, files[path]) for path in paths])
        elif action == "resolve" and file in files:
            self.send_content(
                files[file], ETag=hashlib.sha256(files[file]).hexdigest(), X_Repo_Commit=compute_commit_hash(files)
            )
        elif action == "branch":
            repository.branches.setdefault(revision, dict(repository.files))
            self.send_content({})
        elif action == "preupload":
            paths = [entry["path"] for entry in json.loads(body)["files"]]
            modes = {path: "lfs" if path.endswith(LFS_SUFFIXES) else "regular" for path in paths}
            self.send_content(
                {"files": [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in modes.items()]}
            )
        elif action == "info":
            objects = json.loads(body)["objects"]
            self.send_content(
                {"objects": [o | {"actions": {"upload": {"href": f"{hub.url}/blobs/{o['oid']}"}}} for o in objects]}
            )
        elif action == "commit":
            self.handle_commit(repository, name, files, body)
        else:
            self.send_hub_error(404, "No such file", "EntryNotFound")

    def handle_commit(self, repository, name, files, body):
        if self.server.failure_mode == "disconnect":
            return self.connection.close()
        if self.server.failure_mode == "reject":
            return self.send_hub_error(403, "The storage limit is reached")
        if self.server.before_commit:
            self.server.before_commit()
            self.server.before_commit = None
        lines = [json.loads(line) for line in body.splitlines()]
        if lines[0]["value"].get("parentCommit") not in (None, compute_commit_hash(files)):
            return self.send_hub_error(412, "A commit has happened since")
        for line in lines:
            operation, value = line["key"], line["value"]
            if operation == "deletedFile":
                del files[value["path"]]
            elif operation != "header":
                content = (
                    self.server.blobs[value["oid"]] if operation == "lfsFile" else base64.b64decode(value["content"])
                )
                files[value["path"]] = content
        repository.commits.append(dict(files))
        return self.send_content(
            {
                "commitUrl": f"{self.server.url}/{name}/commit/{compute_commit_hash(files)}",
                "commitOid": compute_commit_hash(files),
            }
        )

    do_GET = do_HEAD = do_POST = do_PUT = handle_api_request
