"""``python -m toy_server FOLDER`` serves that checkpoint on a free port of loopback, and prints its URL."""

import contextlib
import http.server
import json
import sys

import torch
import transformers

from toy_server import faults
from toy_server.decoding import Engine
from toy_server.reader import Reader
from toy_server.replies import BadRequest, Reply


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, folder):
        self.engines = dict.fromkeys(faults.MODELS, Engine(folder)) | dict.fromkeys(faults.READERS, Reader())
        super().__init__(("127.0.0.1", 0), Handler)


class Handler(http.server.BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def do_GET(self):
        if self.path != "/v1/models":
            self._send_error(404, "no such path")
            return
        engines = self.server.engines.items()
        cards = [{"id": name, "owned_by": "toy", "max_model_len": engine.context} for name, engine in engines]
        self._send_json(200, {"object": "list", "data": cards})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        engine = self.server.engines.get(request.get("model"))
        if isinstance(engine, Reader) and self.path == "/tokenize":
            self._send_json(200, {"tokens": engine.tokenizer.encode(request["prompt"])})
            return
        if isinstance(engine, Reader) and self.path == "/detokenize":
            self._send_json(200, {"prompt": engine.tokenizer.decode(request["tokens"])})
            return
        if engine is None or self.path not in ("/v1/completions", "/v1/chat/completions"):
            self._send_error(404, "no such path")
            return
        try:
            reply = Reply(engine, request)
        except BadRequest as error:
            self._send_error(400, str(error))
            return
        if request.get("stream"):
            self._send_events(reply.chunks())
        else:
            self._send_json(200, reply.whole())

    def _send_error(self, status, message):
        self._send_json(status, {"error": {"message": message, "type": "invalid_request_error"}})

    def _send_json(self, status, body):
        self._start_reply(status, "application/json")
        self.wfile.write(json.dumps(body).encode())

    def _send_events(self, chunks):
        with contextlib.suppress(ConnectionError):  # some checks hang up on purpose
            self._start_reply(200, "text/event-stream")
            for chunk in chunks:
                self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())
            self.wfile.write(b"data: [DONE]\n\n")

    def _start_reply(self, status, content_type):
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.end_headers()

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    with Server(sys.argv[1]) as server:
        print(f"http://127.0.0.1:{server.server_port}", flush=True)
        server.serve_forever()
