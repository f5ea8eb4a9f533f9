"""A Hub on loopback that serves kernel repositories, and the makings of such repositories."""

import base64
import hashlib
import io
import json
import sys
import threading
import uuid
import zipfile
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

ANYWHERE = "torch-universal"
WRITER, READER = "hf_writer", "hf_reader"  # tokens


def as_bytes(content):
    return content.encode() if isinstance(content, str) else content


def variant(code="", files=None, *, digest="sha256", zipped=None, **keys):
    """The files of one variant. `keys` go into its metadata, with dashes for underscores."""
    metadata = {
        "name": "my-kernel",
        "id": f"_my_kernel_{uuid.uuid4().hex}",
        "version": 1,
        "license": "MIT",
        "python-depends": [],
        "backend": {"type": "cpu"},
    } | {key.replace("_", "-"): value for key, value in keys.items()}
    files = ({} if code is None else {"__init__.py": code}) | (files or {})
    if zipped is not None:
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            for name, content in zipped.items():
                archive.writestr(name, content)
        files[f"{metadata['id']}.zip"] = buffer.getvalue()
        metadata["build-layout"] = "zip"
    if isinstance(digest, str):
        hashes = {name: hashlib.new(digest, as_bytes(c)).digest() for name, c in files.items()}
        encoded = {name: base64.b64encode(raw).decode() for name, raw in hashes.items()}
        digest = {"algorithm": digest, "files": encoded}
    if digest:
        metadata["digest"] = digest
    return files | {"metadata.json": json.dumps(metadata, indent=2)}


def build(variants):
    return {f"build/{v}/{name}": c for v, files in variants.items() for name, c in files.items()}


def package(code="", files=None, **keys):
    """A repository with one variant, which fits every system."""
    return build({ANYWHERE: variant(code, files, **keys)})


def depending_on(*repo_ids, code="", **keys):
    return package(code, kernel_depends=[{"repo-id": r, "version": 1} for r in repo_ids], **keys)


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(as_bytes(content))
    return folder


def _is_large(path):
    return path.endswith((".so", ".zip", ".bin"))


def _entry(path, content, git_hash):
    oid = hashlib.new(git_hash, b"blob %d\0" % len(content) + content).hexdigest()
    entry = {"type": "file", "path": path, "size": len(content), "oid": oid}
    if _is_large(path):
        lfs = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 130}
        entry |= {"oid": "f" * len(oid), "lfs": lfs}
    return entry


def _missing(what):
    return 404, {"X-Error-Code": f"{what}NotFound"}, b""


def _refusal(status, message):
    return status, {"X-Error-Message": message}, {"error": message}


_NOT_LOGGED_IN = _refusal(401, "Invalid username or password.")
_READ_ONLY = _refusal(403, "You have read access but not the required permissions")


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, headers, body = self.server.answer(self.command, self.path, self.headers, sent)
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        with suppress(OSError):  # the client has given up
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(body)}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

    do_HEAD = do_POST = do_PUT = do_DELETE = do_GET

    def log_message(self, *_):
        pass


class LoopbackHub(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.organisations = {"acme": True, "upstart": False}  # whether each is trusted
        self.branches, self.commits = {}, {}
        self.large_files, self.pull_requests, self.private = {}, [], set()
        self.gated = {}  # by repository, the tokens that may read its files
        self.requests, self.user_agents = [], set()
        self.interference = lambda method, path: None  # may return a reply of its own
        self.page_size, self.git_hash = 1000, "sha1"
        self._connections = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def get_request(self):
        connection, address = super().get_request()
        self._connections.append(connection)
        return connection, address

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):  # a client may end at any time
            super().handle_error(request, address)

    def stop(self):
        """The port stays ours, and refuses connections."""
        self.shutdown()
        for connection in (self.socket, *self._connections):
            with suppress(OSError):
                connection.shutdown(2)

    def environment(self, home):
        return {"HF_ENDPOINT": self.url, "HF_HOME": str(home), "NO_PROXY": "127.0.0.1"}

    def publish(self, repo_id, files, branch="v1", repo_type="kernel"):
        commit = hashlib.new(self.git_hash, uuid.uuid4().bytes).hexdigest()
        self.commits[commit] = {path: as_bytes(content) for path, content in files.items()}
        self.branches.setdefault((f"{repo_type}s", repo_id), {})[branch] = commit
        return commit

    def fail(self, status, times=None, where="", **headers):
        """Answers `status` to the next `times` requests that contain `where`."""
        left = [times]

        def interference(method, path):
            if where in f"{method} {path}" and left[0] != 0:
                left[0] = left[0] and left[0] - 1
                return status, {k.replace("_", "-"): v for k, v in headers.items()}, b""
            return None

        self.interference = interference

    def answer(self, method, target, headers, sent):
        url = urlsplit(target)
        path, query = unquote(url.path), {k: v[0] for k, v in parse_qs(url.query).items()}
        if path == "/api/agent-harnesses":  # huggingface_hub's own, at most once a process
            return 200, {}, {}
        self.requests.append(f"{method} {path}")
        self.user_agents.add(headers["User-Agent"])
        if reply := self.interference(method, path):
            return reply
        # A slash in a revision has to be quoted.
        parts = [unquote(part) for part in url.path.split("/")[1:]]
        token = headers.get("Authorization", "").removeprefix("Bearer ")
        if token not in ("", WRITER, READER):
            return _refusal(401, "Invalid credentials in Authorization header")
        if method in ("GET", "HEAD"):
            return self._route(url, parts, query, token)
        if parts[0] == "large":
            self.large_files[hashlib.sha256(sent).hexdigest()] = sent
            return 200, {}, b""
        if not token:
            return _NOT_LOGGED_IN
        if parts[-2:] == ["objects", "batch"]:
            return self._batch(json.loads(sent), token)
        if token == READER and "create_pr" not in query:
            return _READ_ONLY
        if parts == ["api", "repos", "create"]:
            return self._create(json.loads(sent))
        return self._change(method, parts, query, sent)

    def _batch(self, asked, token):
        if token == READER and "ref" in asked:
            return _READ_ONLY
        for each in (each for each in asked["objects"] if each["oid"] not in self.large_files):
            each["actions"] = {"upload": {"href": f"{self.url}/large/{each['oid']}"}}
        return 200, {}, {"transfer": "basic", "objects": asked["objects"]}

    def _create(self, asked):
        repo_id = f"{asked['organization']}/{asked['name']}"
        reply = {"url": f"{self.url}/kernels/{repo_id}"}
        if (f"{asked['type']}s", repo_id) in self.branches:
            return 409, {}, {"error": "You already created this repo", **reply}
        self.publish(repo_id, {".gitattributes": ""}, "main", asked["type"])
        self.private.update([repo_id] * (asked.get("visibility") == "private"))
        return 200, {}, reply

    def _change(self, method, parts, query, sent):
        _, kind, owner, name, verb, branch = parts
        branches = self.branches[kind, f"{owner}/{name}"]
        if verb == "branch" and method == "DELETE":
            del branches[branch]
            return 200, {}, b""
        if verb == "branch":
            status = 409 if branch in branches else 200
            branches.setdefault(branch, branches["main"])
            return status, {}, b""
        if branch not in branches:
            return _missing("Revision")
        if verb == "preupload":
            paths = [file["path"] for file in json.loads(sent)["files"]]
            modes = [{"path": p, "uploadMode": "lfs" if _is_large(p) else "regular"} for p in paths]
            return 200, {}, {"files": [{**mode, "shouldIgnore": False} for mode in modes]}
        return self._commit(f"{owner}/{name}", branch, "create_pr" in query, sent)

    def _commit(self, repo_id, branch, as_pull_request, sent):
        header, *lines = map(json.loads, sent.splitlines())
        parent = self.branches["kernels", repo_id][branch]
        if header["value"].get("parentCommit", parent) != parent:
            return _refusal(412, "A commit has happened since")
        files = dict(self.commits[parent])
        for kind, value in ((line["key"], line["value"]) for line in lines):
            if kind == "deletedFile":
                del files[value["path"]]
            elif kind == "lfsFile":
                files[value["path"]] = self.large_files[value["oid"]]
            else:
                assert not _is_large(value["path"])
                files[value["path"]] = base64.b64decode(value["content"])
        commit, reply = self.publish(repo_id, files, branch), {}
        if as_pull_request:
            self.branches["kernels", repo_id][branch] = parent
            self.pull_requests.append((branch, commit))
            reply["pullRequestUrl"] = f"{self.url}/kernels/{repo_id}/discussions/1"
        address = f"{self.url}/kernels/{repo_id}/commit/{commit}"
        return 200, {}, {**reply, "commitOid": commit, "commitUrl": address}

    def _route(self, url, parts, query, token):
        if parts[:2] == ["api", "organizations"]:
            if parts[2] not in self.organisations:
                return 404, {}, b""
            return (
                200,
                {},
                {"name": parts[2], "trustedKernelPublisher": self.organisations[parts[2]]},
            )
        if parts[0] == "api":
            parts = parts[1:]
        elif parts[0] != "kernels":
            parts = ["models", *parts]
        kind, owner, name, *rest = parts
        branches = self.branches.get((kind, f"{owner}/{name}"))
        if not token and (branches is None or f"{owner}/{name}" in self.private):
            return _NOT_LOGGED_IN
        if branches is None:
            return _missing("Repo")
        if rest in ([], ["refs"]):
            refs = [
                {"name": branch, "ref": f"refs/heads/{branch}", "targetCommit": commit}
                for branch, commit in branches.items()
            ]
            return 200, {}, {"branches": refs, "tags": [], "converts": []}
        verb, revision, *inner = rest
        if (
            commit := branches.get(revision.removeprefix("refs/heads/"), revision)
        ) not in self.commits:
            return _missing("Revision")
        if verb == "revision":
            return 200, {}, {"id": f"{owner}/{name}", "sha": commit}
        files, path = self.commits[commit], "/".join(inner)
        if verb == "tree":
            status, headers, entries = self._tree(url, files, path, query)
            for entry in entries if f"{owner}/{name}" in self.gated else ():
                if "lfs" in entry:
                    entry["lfs"]["oid"] = entry["xetHash"] = "*" * 64
            return status, headers, entries
        if token not in self.gated.get(f"{owner}/{name}", [token]):
            return 403 if token else 401, {"X-Error-Code": "GatedRepo"}, b""
        if path not in files:
            return _missing("Entry")
        entry = _entry(path, files[path], self.git_hash)
        etag = entry.get("lfs", entry)["oid"]
        return 200, {"X-Repo-Commit": commit, "ETag": f'"{etag}"'}, files[path]

    def _tree(self, url, files, folder, query):
        prefix, entries = f"{folder}/" if folder else "", {}
        is_recursive = query["recursive"].lower() == "true"
        for path in (path for path in files if path.startswith(prefix)):
            parts = path.removeprefix(prefix).split("/")
            for depth in range(1, len(parts) + 1 if is_recursive else 2):
                inner = prefix + "/".join(parts[:depth])
                folder = {"type": "directory", "path": inner, "oid": "d" * 40, "size": 0}
                is_file = inner == path
                entries[inner] = _entry(path, files[path], self.git_hash) if is_file else folder
        if not entries:
            return _missing("Entry")
        start = int(query.get("cursor", 0))
        end, headers = start + self.page_size, {}
        if end < len(entries):
            following = f"{self.url}{url.path}?recursive={is_recursive}&cursor={end}"
            headers["Link"] = f'<{following}>; rel="next"'
        return 200, headers, list(entries.values())[start:end]
