"""A real S3 server, and a proxy before it that records requests, and can slow them or hold commits back."""

import http.client
import json
import re
import secrets
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import s3fs
from botocore.exceptions import BotoCoreError

from benchmarks.servers.processes import LOOPBACK, free_port, server, wait_for

BUCKET = "drafts"
COMMIT = re.compile(r"/states/\w+/(\w+)/manifest\.json$")


@contextmanager
def seaweed(folder):
    """Yields the proxy."""
    folder.mkdir(mode=0o700)
    key, secret, port = secrets.token_hex(8), secrets.token_hex(), free_port()
    user = {"name": "test", "credentials": [{"accessKey": key, "secretKey": secret}], "actions": ["Admin"]}
    (folder / "users.json").write_text(json.dumps({"identities": [user]}))
    grpc = {part: free_port() for part in ("master", "volume", "filer", "s3")}
    ports = [f"-{part}.port={free_port()}" for part in ("master", "volume", "filer")]
    ports += [f"-{part}.port.grpc={grpc_port}" for part, grpc_port in grpc.items()]
    command = (
        f"weed server -dir=. -ip={LOOPBACK} -ip.bind={LOOPBACK} -master.telemetry=false -master.volumeSizeLimitMB=256 "
        f"-volume.max=32 -volume.minFreeSpace=100MiB -filer.localSocket=filer.sock -s3 -s3.config=users.json "
        f"-s3.ip.bind={LOOPBACK} -s3.port={port} -s3.port.iceberg=0 -s3.localSocket=s3.sock"
    )
    fs = s3fs.S3FileSystem(key=key, secret=secret, endpoint_url=f"http://{LOOPBACK}:{port}", use_listings_cache=False)

    def ready():
        with suppress(OSError, BotoCoreError):
            fs.makedirs(BUCKET, exist_ok=True)
            fs.pipe_file(f"{BUCKET}/ready", bytes(1 << 20))
            return True

    with server(folder, *command.split(), *ports, ready=ready), Proxy(port, fs) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
            for part, grpc_port in grpc.items():  # it puts these in /tmp, whatever TMPDIR says
                Path(f"/tmp/seaweedfs-{part}-grpc-{grpc_port}.sock").unlink(missing_ok=True)


class Proxy(ThreadingHTTPServer):
    """A tiny chunk takes milliseconds. Holding its commit keeps a pod at a known point, for a test to strike."""

    request_queue_size = 256

    def __init__(self, upstream, fs):
        super().__init__((LOOPBACK, 0), _Forward)
        self.upstream, self.fs = upstream, fs
        self.credentials = {"AWS_ACCESS_KEY_ID": fs.key, "AWS_SECRET_ACCESS_KEY": fs.secret}
        self.settings = {
            "AWS_ENDPOINT_URL": f"http://{LOOPBACK}:{self.server_port}",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self.requests = []  # (method, path, range, status)
        self.bytes_per_second = float("inf")  # of each connection
        self.held = []  # the digests of the chunks whose commit is waiting
        self._gate, self._passed, self._allowance, self._refusing = threading.Condition(), set(), None, False

    def allow(self, commits=None):
        """Let that many more chunks of states commit, or all."""
        with self._gate:
            self._passed, self._allowance = set(), commits
            self._gate.notify_all()

    @contextmanager
    def refusing(self):
        """Fail the commits that are held, so that a pod which was told to stop is not kept waiting for them."""
        with self._gate:
            self._refusing = True
            self._gate.notify_all()
        try:
            yield
            wait_for("held commits to be refused", lambda: not self.held)
        finally:
            self._refusing = False

    def admits(self, digest):
        with self._gate:
            self.held.append(digest)
            self._gate.wait_for(
                lambda: self._refusing or self._allowance is None or len(self._passed | {digest}) <= self._allowance
            )
            self.held.remove(digest)
            if not self._refusing:
                self._passed.add(digest)
            return not self._refusing


class _Forward(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        began = time.monotonic()
        proxy, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.command == "PUT" and (commit := COMMIT.search(self.path)) and not proxy.admits(commit[1]):
            return self.send_error(403)
        upstream = http.client.HTTPConnection(LOOPBACK, proxy.upstream)
        upstream.request(self.command, self.path, body, dict(self.headers))
        response = upstream.getresponse()
        data = response.read()
        upstream.close()
        time.sleep(max(0, began + (len(body) + len(data)) / proxy.bytes_per_second - time.monotonic()))
        proxy.requests.append((self.command, self.path, self.headers.get("Range"), response.status))
        self.send_response_only(response.status)
        headers = {name: value for name, value in response.getheaders() if name.lower() != "transfer-encoding"}
        for name, value in ({"Content-Length": len(data)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    do_DELETE = do_GET = do_HEAD = do_POST = do_PUT = forward

    def handle(self):
        with suppress(ConnectionError):  # of a pod that was killed
            super().handle()

    def log_message(self, *_):
        pass
