"""Servers for the tests. All listen on 127.0.0.1 only."""

import contextlib
import http.client
import http.server
import socket
import subprocess
import threading
import time


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def wait_until(is_ready, seconds=60):
    deadline = time.monotonic() + seconds
    while not is_ready():
        assert time.monotonic() < deadline, "it never became ready"
        time.sleep(0.05)


@contextlib.contextmanager
def running(command, log, **options):
    with open(log, "wb") as output, subprocess.Popen(command, stdout=output, stderr=output, **options) as process:
        try:
            yield process
        finally:
            process.kill()


class Relay(http.server.ThreadingHTTPServer):
    """Stands before the S3 server, to count requests and to spoil some. `fault` may return a status, or "cut"."""

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _RelayHandler)
        self.upstream_port = port
        self.requests = []
        self.fault = lambda method, path: None
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()


class _RelayHandler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.fault(self.command, self.path)
        if isinstance(fault, int):
            # As S3 does, repeat the signed request in the refusal.
            status, data = fault, f"<Error><Code>Spoiled</Code><Request>{self.headers}</Request></Error>".encode()
            headers = [("Content-Length", len(data))]
        else:
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.upstream_port)) as upstream:
                upstream.request(self.command, self.path, body, dict(self.headers))
                response = upstream.getresponse()
                status, data = response.status, response.read()
                headers = [pair for pair in response.getheaders() if pair[0] != "Transfer-Encoding"]
                headers += [] if response.getheader("Content-Length") else [("Content-Length", len(data))]
        self.server.requests.append((self.command, self.path, len(data)))
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.close_connection = fault == "cut"
        with contextlib.suppress(OSError):
            self.wfile.write(b"" if self.command == "HEAD" else data[: len(data) // 2] if fault == "cut" else data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay
