"""A real llama-server on loopback, and a proxy that tampers with what passes between it and inferdiff."""

import contextlib
import http.server
import json
import os
import socket
import subprocess
import threading
import time

import urllib3

import converted
from inferdiff.models.tiny import write_tiny


def tiny_file(model_type, folder):
    write_tiny(model_type, 0, folder / "original")
    return converted.gguf_of(folder / "original", folder / "model.gguf")


def free_port():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        return unused.getsockname()[1]


@contextlib.contextmanager
def llama_server(file, *flags, port=None):
    """Yields the process, which has its address as ``url``."""
    port, program = port or free_port(), converted.worker("llamacpp").with_name("llama-server")
    command = [program, "-m", file, "--host", "127.0.0.1", "--port", port, "-t", 1, "-c", 4096, "-np", 4, *flags]
    quiet, one_thread = subprocess.DEVNULL, os.environ | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    process = subprocess.Popen(list(map(str, command)), stdout=quiet, stderr=quiet, env=one_thread)
    process.url = f"http://127.0.0.1:{port}"
    try:
        while not _is_ready(process.url):
            assert process.poll() is None, "llama-server did not start"
            time.sleep(0.05)
        yield process
    finally:
        process.kill()
        process.wait()


def _is_ready(url):
    with contextlib.suppress(urllib3.exceptions.HTTPError):
        return urllib3.request("GET", f"{url}/health", retries=False).status == 200
    return False


class Exchange:
    """One request at the proxy. ``body`` is empty unless it asks for a completion."""

    def __init__(self, handler, upstream):
        self.path, self.headers, self._upstream = handler.path, handler.headers, upstream
        self._data = handler.rfile.read(int(handler.headers.get("Content-Length", 0)))
        self.body = json.loads(self._data) if self.path.endswith("/completions") else {}

    def forward(self, edit=lambda text: text, **changes):
        """The real server's status, text and headers."""
        data = json.dumps(self.body | changes) if self.body else self._data or None
        url = self._upstream + urllib3.util.parse_url(self.path).request_uri
        headers = {name: self.headers[name] for name in ("Authorization", "Content-Type") if name in self.headers}
        found = urllib3.PoolManager().request("POST" if data else "GET", url, body=data, headers=headers, retries=False)
        return found.status, edit(found.data.decode()), {"Content-Type": found.headers["Content-Type"]}


@contextlib.contextmanager
def proxy(upstream, tamper):
    """Yields its URL. ``tamper`` takes an ``Exchange``, and answers it or returns None to have it forwarded."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            exchange = Exchange(self, upstream)
            with contextlib.suppress(ConnectionError):  # by raising it, ``tamper`` drops the connection
                status, text, headers = tamper(exchange) or exchange.forward()
                self.send_response(status)
                for name, value in headers.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(text.encode())

        do_POST = do_GET

        def log_message(self, *_):
            pass

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 32

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
