"""A real llama-server on loopback, and a proxy that tampers with what passes between it and inferdiff."""

import contextlib
import http.server
import json
import os
import re
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import gguf
import urllib3
from safetensors.torch import load_file, save_file

import converted
from inferdiff.engines.server.process import Process, free_port
from inferdiff.models import lora
from inferdiff.models.tiny import write_tiny
from inferdiff.models.tiny_chat import write_tiny_chat
from inferdiff.worker.environments import Recipe

GO_TEMPLATE = """<|im_start|>system
{{ if .System }}{{ .System }}{{ else }}You run a harbour.{{ end }}{{ if .Tools }}
<tools>{{ range .Tools }}
{"type": "function", "function": {"name": "{{ .Function.Name }}", "description": "{{ .Function.Description }}", \
"parameters": {"type": "object", "properties": {"port": {"type": "string", "enum": ["Tromsø 港 🚢"]}}, \
"required": ["port"]}}}{{ end }}
</tools>{{ end }}<|im_end|>
{{ range .Messages }}{{ if ne .Role "system" }}<|im_start|>{{ .Role }}
{{ .Content }}{{ if .ToolCalls }}<tool_call>
{{ range .ToolCalls }}{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}{{ end }}
</tool_call>{{ end }}<|im_end|>
{{ end }}{{ end }}<|im_start|>assistant
"""
AS_THE_MODEL_IN_OLLAMA = f'TEMPLATE """{GO_TEMPLATE}"""\nPARAMETER repeat_penalty 1\nPARAMETER seed 1\n'


def tiny_file(model_type, folder):
    write_tiny(model_type, 0, folder / "original")
    return converted.gguf_of(folder / "original", folder / "model.gguf")


def program_of(package, release):
    """A published build of llama.cpp or Ollama, from conda-forge."""
    program = {"llama.cpp": "llama-server", "ollama": "ollama"}[package]
    return converted.worker(f"{package}-{release}", Recipe(None, conda=(f"{package}={release}=cpu*",), program=program))


def chat_server(file, *flags, **more):
    """With a seed of its own, it gets a seed in each request, so that a test draws the same tokens each time."""
    return llama_server(file, "--seed", 1, *flags, **more)


def chat_file(folder):
    write_tiny_chat(folder / "chat")
    return converted.gguf_of(folder / "chat", folder / "chat.gguf")


@contextlib.contextmanager
def llama_server(file, *flags, port=None, program=None):
    """Yields the process, which has its address as ``url``."""
    port, program = port or free_port(), program or converted.worker("llamacpp").with_name("llama-server")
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


@contextlib.contextmanager
def ollama_server(file, modelfile="", program=None, name="tiny"):
    """Yields its URL. Its home is beside the file."""
    program, port, home = program or converted.worker("ollama"), free_port(), Path(tempfile.mkdtemp(dir=file.parent))
    variables = {"HOME": str(home), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    (home / "Modelfile").write_text(f"FROM {file}\nPARAMETER num_thread 1\n{modelfile}")
    process = Process("Ollama", port, home / "log", 60)
    try:
        process.start([program, "serve"], variables)
        subprocess.run([program, "create", name], cwd=home, env=variables, check=True, capture_output=True)
        yield process.url
    finally:
        process.stop()


def _is_ready(url):
    with contextlib.suppress(urllib3.exceptions.HTTPError):
        return urllib3.request("GET", f"{url}/health", retries=False).status == 200
    return False


class Exchange:
    """One request at the proxy. ``body`` is empty unless it asks for a completion or a template."""

    def __init__(self, handler, upstream):
        self.path, self.headers, self._upstream = handler.path, handler.headers, upstream
        self._data = handler.rfile.read(int(handler.headers.get("Content-Length", 0)))
        self.body = json.loads(self._data) if self.path.endswith(("/completions", "/apply-template")) else {}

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


def adapter_for(original, folder, **config):
    """A random adapter of the model's MLPs, as peft stores it."""
    folder.mkdir()
    lora.write_random(original, folder)
    tensors = {name: each for name, each in load_file(folder / lora.WEIGHTS).items() if ".mlp." in name}
    save_file(tensors, folder / lora.WEIGHTS)
    (folder / lora.CONFIG).write_text(json.dumps(json.loads((folder / lora.CONFIG).read_text()) | config))
    return folder


def adapter_as_gguf(folder, path, alpha):
    """llama.cpp scales it by ``alpha`` over its rank."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", alpha)
    for name, tensor in load_file(folder / lora.WEIGHTS).items():
        layer, part, side = re.search(r"(\d+)\.mlp\.(\w+)_proj\.lora_(.)", name).groups()
        writer.add_tensor(f"blk.{layer}.ffn_{part}.weight.lora_{side.lower()}", tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
