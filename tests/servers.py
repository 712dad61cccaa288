"""Real servers on loopback: HTTP that misbehaves on request, and S3."""

import contextlib
import http.server
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
import urllib.parse

KEY, SECRET = "testing", "not-a-real-secret"


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


class Http(http.server.ThreadingHTTPServer):
    """Serves a folder. `fault(name, start)` may give a status, "drop" or "stall". `sent` has (name, start, bytes)."""

    request_queue_size = 128

    def __init__(self, folder, *, ranges=True, lengths=True, versions=True, query=None, delay=0):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.query, self.delay = folder, query, delay
        self.ranges, self.lengths, self.versions = ranges and lengths, lengths, versions
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.fault = lambda name, start: None
        self.sent, self.headers, self.stopped = [], [], threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.stopped.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients hang up when they have what they came for."""

    def shard_bytes(self):
        return sum(count for name, _, count in self.sent if re.search(r"\.tar(\.gz)?$", name))


class _Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        server, url = self.server, urllib.parse.urlsplit(self.path)
        name = urllib.parse.unquote(url.path[1:])
        asked = server.ranges and re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        start, path = int(asked[1]) if asked else 0, server.folder / name
        server.headers.append(self.headers)
        time.sleep(server.delay)
        fault = 403 if server.query not in (None, url.query) else server.fault(name, start) if path.is_file() else 404
        if isinstance(fault, int):
            server.sent.append((name, start, 0))
            return self.send_error(fault)
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            stop = min(int(asked[2]) + 1, status.st_size) if asked and asked[2] else status.st_size
            if asked and start >= stop:
                return self.send_error(416)
            self.send_response(206 if asked else 200)
            if asked:
                self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{status.st_size}")
            if server.lengths:
                self.send_header("Content-Length", str(stop - start))
            if server.versions:
                self.send_header("ETag", f'"{status.st_mtime_ns}"')
            self.end_headers()
            count = (stop - start + 1) // 2 if fault else stop - start
            server.sent.append((name, start, count))
            if count:
                self.connection.sendfile(file, start, count)
        if fault == "stall":
            server.stopped.wait()


@contextlib.contextmanager
def s3(folder):
    """SeaweedFS if it is installed, and else moto. Yields the storage options; there is a bucket named "data"."""
    ports = iter({free_port() for _ in range(16)})
    port, weed = next(ports), shutil.which("weed")
    assert weed or not os.environ.get("TARRED_REQUIRE_PEERS"), "SeaweedFS is not on the PATH"
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port]
    if weed:
        user = {"name": "tests", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
        command = [weed, "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
        command += ["-s3", f"-s3.config={folder}/s3.json", f"-s3.port={port}", "-s3.port.iceberg=0"]
        command += ["-master.peers=none", "-master.volumeSizeLimitMB=64", "-volume.max=32", "-volume.minFreeSpace=0"]
        names = ("master.port", "volume.port", "filer.port")
        command += [f"-{name}={next(ports)}" for name in (*names, *(f"{n}.grpc" for n in (*names, "s3.port")))]
    options = {"endpoint_url": f"http://127.0.0.1:{port}", "key": KEY, "secret": SECRET}
    with open(folder / "log", "wb") as log, subprocess.Popen(list(map(str, command)), stdout=log, stderr=log) as server:
        try:
            _wait_until_writable(options, server, folder / "log")
            yield options
        finally:
            server.kill()


def _wait_until_writable(options, server, log):
    import s3fs  # Only here, since it is slow to import.

    system, deadline = s3fs.S3FileSystem(**options), time.monotonic() + 90
    while True:
        try:
            socket.create_connection(("127.0.0.1", urllib.parse.urlsplit(options["endpoint_url"]).port)).close()
            system.makedirs("data", exist_ok=True)
            return system.pipe("data/ready", b"x" * 9999)
        except OSError:
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-3000:]
            time.sleep(0.2)
