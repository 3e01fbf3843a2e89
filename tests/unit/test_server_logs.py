"""Why a server did not start. The lines are those of the real servers."""

import socket
import sys

import pytest

from inferdiff.core.errors import DidNotStart
from inferdiff.engines.server.logs import first_error
from inferdiff.engines.server.process import LOOPBACK, Process, free_port


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (
            "0.00.013.929 E gguf_init_from_file: failed to open GGUF file 'm.gguf' (No such file or directory)\n"
            "0.00.016.273 E llama_model_load: error loading model: llama_model_loader: failed to load model",
            "gguf_init_from_file: failed to open GGUF file 'm.gguf' (No such file or directory)",
        ),
        (
            "ggml_cuda_init: failed to initialize CUDA: no CUDA-capable device is detected\n"
            "llama_init_from_model: V cache quantization requires flash_attn\n"
            "common_init_result: failed to create context with model 'm.gguf'",
            "llama_init_from_model: V cache quantization requires flash_attn",
        ),
        (
            'error while handling argument "-ctk": Unsupported cache type: q3\n\nusage:\nto show complete usage',
            'error while handling argument "-ctk": Unsupported cache type: q3',
        ),
        ("usage: vllm [-h]\nvllm: error: unrecognized arguments: --bogus", "error: unrecognized arguments: --bogus"),
        (
            "WARNING 01-01 This can cause OSError: Too many open files\n"
            "ImportError: an optional kernel is missing\n"
            "(APIServer pid=1) pydantic_core._pydantic_core.ValidationError: 1 validation error for ModelConfig\n"
            "(APIServer pid=1)   Value error, max_model_len is too large [type=value_error, input_value=Args(1)]",
            "Value error, max_model_len is too large",
        ),
        (
            "\x1b[0;36m(EngineCore pid=2)\x1b[0m ERROR [core.py:1] torch.OutOfMemoryError: CUDA out of memory.\n"
            "RuntimeError: Engine core initialization failed. See root cause above.",
            "OutOfMemoryError: CUDA out of memory.",
        ),
        ("ModuleNotFoundError: No module named 'vllm'", "ModuleNotFoundError: No module named 'vllm'"),
        ("Error: mkdir /models: permission denied", "Error: mkdir /models: permission denied"),
        ("0.00.010.000 I srv  load_model: loading model 'm.gguf'", None),
    ],
)
def test_the_first_real_cause_is_found(log, cause):
    assert first_error(log) == cause


@pytest.mark.parametrize(
    ("code", "says"),
    [
        ("print('version 1')", "must stay in the foreground.*'version 1'"),
        ("import os; os.kill(os.getpid(), 9)", "too little memory"),
        ("print('loading'); raise SystemExit(3)", "exited with code 3. Its last line was 'loading'"),
    ],
)
def test_a_server_that_ends_without_an_error_message_says_how(code, says, tmp_path):
    with pytest.raises(DidNotStart, match=says):
        Process("It", free_port(), tmp_path / "log", 60).start([sys.executable, "-c", code], {})


def test_a_server_that_has_outlived_its_stop_is_not_taken_for_the_next(tmp_path, monkeypatch):
    monkeypatch.setattr("inferdiff.engines.server.process._TIME_TO_FREE_THE_PORT", 0)
    with socket.create_server((LOOPBACK, 0)) as daemon, pytest.raises(DidNotStart, match="still listens"):
        Process("It", daemon.getsockname()[1], tmp_path / "log", 60).start([sys.executable, "-c", ""], {})
