"""One folder in each kind of place, which a test can fill and examine without going through weightcast."""

import hashlib
import http.server
import json
import threading
from urllib.parse import unquote, urlsplit

import obstore
from obstore.store import MemoryStore

from support import listing
from weightcast.places import place_at
from weightcast.places.bucket import Bucket
from weightcast.places.objects import ObjectPlace


class LocalSite:
    def __init__(self, folder):
        self.folder = folder

    def place(self, name):
        return place_at(f"{self.folder}/{name}")

    def put(self, name, data):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_bytes(data)

    def everything(self):
        return {name: (self.folder / name).read_bytes() for name in listing(self.folder)}


class ObjectSite:
    def __init__(self):
        self.store = MemoryStore()

    def place(self, name):
        return ObjectPlace(Bucket("s3://bucket", self.store), name)

    def put(self, name, data):
        obstore.put(self.store, name, data)

    def everything(self):
        names = [each["path"] for each in obstore.list(self.store).collect()]
        return {name: bytes(obstore.get(self.store, name).bytes()) for name in names}


class HubSite(http.server.ThreadingHTTPServer):
    """Answers the Hub's real client for one model. Each `put` makes a commit, and earlier commits stay readable."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _HubHandler)
        self.commits = {}
        self.head = None
        self.lists_sizes = True
        self.honours_ranges = True
        self.put("README.md", b"A model.")
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def point_client_here(self, monkeypatch):
        endpoint = f"http://127.0.0.1:{self.server_port}"
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", endpoint)
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "dummy-token")

    def place(self, name):
        return place_at(f"hf://owner/model/{name}")

    def put(self, name, data):
        files = self.commits.get(self.head, {}) | {name: data}
        self.head = hashlib.sha1(b"%d" % len(self.commits)).hexdigest()
        self.commits[self.head] = files


class _HubHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        site, path = self.server, unquote(urlsplit(self.path).path)
        if path == "/api/models/owner/model":
            files = [
                {"rfilename": name, **({"size": len(data)} if site.lists_sizes else {})}
                for name, data in site.commits[site.head].items()
            ]
            self.answer(200, json.dumps({"id": "owner/model", "sha": site.head, "siblings": files}).encode())
        elif path.startswith("/owner/model/resolve/"):
            commit, _, name = path.removeprefix("/owner/model/resolve/").partition("/")
            data = site.commits[commit][name]
            if "Range" in self.headers and site.honours_ranges:
                first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
                self.answer(206, data[first : last + 1])
            else:
                self.answer(200, data, {"X-Repo-Commit": commit, "ETag": f'"{commit}"'})
        else:
            self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET

    def answer(self, status, body, headers=None):
        self.send_response_only(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)
