"""A real docker-registry on loopback, with a token server when it has users."""

import base64
import contextlib
import json
import re
import ssl
import subprocess
import tarfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import httpx

from tests.support.images import INDEX, blob_path
from tests.support.requirements import require_programs
from tests.support.waiting import wait_until


@contextlib.contextmanager
def http_server(respond, tls=None):
    """Serve `respond(request) -> (status, headers, body)` on loopback, and yield `host:port`.

    A body may be an iterator of chunks. The connection closes after each response.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = respond(self)
            if isinstance(body, bytes):
                headers, body = {"Content-Length": len(body), **headers}, [body]
            with contextlib.suppress(ConnectionError):
                self.send_response(status)
                for name, value in headers.items():
                    self.send_header(name, value)
                self.end_headers()
                for chunk in body:
                    self.wfile.write(chunk)

        do_POST = do_PUT = do_DELETE = do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def basic(username, password):
    return base64.b64encode(f"{username}:{password}".encode()).decode()


def _base64url(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


class Registry:
    """With `users` (name to password), repositories under `private/` need one of them to log in.

    The token server also takes a user's password as a refresh token.
    """

    def __init__(self, folder, users=None):
        require_programs("docker-registry", "openssl")
        self.folder = Path(folder)
        self.users = users

    def __enter__(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        config = {
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": str(self.folder / "data")}},
            "http": {"addr": "127.0.0.1:0"},
        }
        with contextlib.ExitStack() as stack:
            if self.users:
                config["auth"] = {"token": self._start_token_server(stack)}
            (self.folder / "config.yml").write_text(json.dumps(config))
            log = self.folder / "log"
            with log.open("wb") as output:
                command = ["docker-registry", "serve", self.folder / "config.yml"]
                process = subprocess.Popen(command, stdout=output, stderr=output)
            stack.enter_context(process)
            stack.callback(process.kill)
            self.address = wait_until(
                lambda: re.search(r"listening on (127\.0\.0\.1:\d+)", log.read_text()),
                "the registry's start",
            )[1]
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def push(self, archive, name):
        """Push an OCI layout (a tar, or its files by path) as `name`. Return the full name."""
        files = archive
        if not isinstance(archive, dict):
            with tarfile.open(archive) as tar:
                files = {each.name: tar.extractfile(each).read() for each in tar if each.isfile()}
        repository, tag = name.split(":")
        headers = {}
        if self.users:
            headers["Authorization"] = f"Bearer {self._token(repository, ['pull', 'push'])}"
        base = f"http://{self.address}/v2/{repository}"

        def put(descriptor, reference):
            data = files[blob_path(descriptor)]
            if descriptor["mediaType"] == INDEX:
                for child in json.loads(data)["manifests"]:
                    put(child, child["digest"])
            else:
                manifest = json.loads(data)
                for blob in [manifest["config"], *manifest["layers"]]:
                    upload = client.post("/blobs/uploads/").headers["Location"]
                    url = f"{upload}&digest={blob['digest']}"
                    client.put(url, content=files[blob_path(blob)]).raise_for_status()
            kind = {"Content-Type": descriptor["mediaType"]}
            client.put(f"/manifests/{reference}", content=data, headers=kind).raise_for_status()

        with httpx.Client(base_url=base, headers=headers, timeout=120, trust_env=False) as client:
            put(json.loads(files["index.json"])["manifests"][0], tag)
        return f"{self.address}/{name}"

    def _start_token_server(self, stack):
        request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=tokens -keyout key.pem -out cert.pem"
        subprocess.run(
            ["openssl", *request.split()], cwd=self.folder, check=True, capture_output=True
        )
        return {
            "realm": f"http://{stack.enter_context(http_server(self._grant))}/token",
            "service": "registry",
            "issuer": "tokens",
            "rootcertbundle": str(self.folder / "cert.pem"),
        }

    def _grant(self, request):
        if request.command == "POST":
            query = parse_qs(request.rfile.read(int(request.headers["Content-Length"])).decode())
            given, valid = query["refresh_token"][0], self.users.values()
        else:
            query = parse_qs(urlsplit(request.path).query)
            given = request.headers["Authorization"]
            valid = [f"Basic {basic(*user)}" for user in self.users.items()]
        if given and given not in valid:
            return 401, {}, b'{"details": "incorrect username or password"}'
        repository = query["scope"][0].split(":")[1]
        token = self._token(
            repository, ["pull"] if given or not repository.startswith("private/") else []
        )
        field = "access_token" if request.command == "POST" else "token"
        return 200, {}, json.dumps({field: token}).encode()

    def _token(self, repository, actions):
        certificate = ssl.PEM_cert_to_DER_cert((self.folder / "cert.pem").read_text())
        header = {"typ": "JWT", "alg": "RS256", "x5c": [base64.b64encode(certificate).decode()]}
        now = int(time.time())
        claims = {"iss": "tokens", "aud": "registry", "nbf": now - 60, "exp": now + 600}
        claims["access"] = [{"type": "repository", "name": repository, "actions": actions}]
        signed = ".".join(_base64url(json.dumps(part).encode()) for part in (header, claims))
        sign = ["openssl", "dgst", "-sha256", "-sign", self.folder / "key.pem"]
        return f"{signed}.{_base64url(subprocess.check_output(sign, input=signed.encode()))}"
