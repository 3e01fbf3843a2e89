import os
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch

import converted
from inferdiff import cache
from inferdiff.checks import subject
from inferdiff.models.tiny import write_tiny
from serving import llama_server, tiny_file


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    """Converted models stay out of the user's cache. Worker environments are slow to set up, so they are shared."""
    workers, own = cache.root() / "workers", tmp_path_factory.mktemp("cache")
    workers.mkdir(parents=True, exist_ok=True)
    (own / "workers").symlink_to(workers)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("INFERDIFF_CACHE", str(own))
        yield


@pytest.fixture(scope="session")
def llama_python():
    return str(converted.worker("llamacpp"))


@pytest.fixture(scope="session")
def _int8_settings():
    """The first variables under which CTranslate2's int8 is right on this CPU: with VNNI, on AMD, or on Intel."""
    for settings in ({}, {"CT2_USE_MKL": "1"}, {"CT2_USE_MKL": "1", "MKL_CBWR": "COMPATIBLE"}):
        with mock.patch.dict(os.environ, settings):
            if not converted.int8_overflows():
                return settings, False
    return {}, True


@pytest.fixture
def int8_overflows(request, _int8_settings, monkeypatch):
    """Whether int8 overflows in CTranslate2's workers. They avoid it if they can, unless a parameter sets variables."""
    torch.ones(64, 64) @ torch.ones(64, 64)  # torch's MKL reads its variables once, and these are not meant for it
    given = getattr(request, "param", None)
    settings, overflows = _int8_settings
    for name, value in (settings if given is None else given).items():
        monkeypatch.setenv(name, value)
    return overflows if given is None else converted.int8_overflows()


@pytest.fixture
def python_with(tmp_path):
    """Makes an interpreter that runs some code first, which plants a fault in the real engine of a worker."""

    def make(code, python=sys.executable):
        (tmp_path / "sitecustomize.py").write_text(code)
        wrapper = tmp_path / "python"
        wrapper.write_text(f'#!/bin/sh\nPYTHONPATH={shlex.quote(str(tmp_path))} exec {shlex.quote(python)} "$@"\n')
        wrapper.chmod(0o755)
        return str(wrapper)

    return make


@pytest.fixture
def tiny_folder(tmp_path):
    """Writes a tiny model with changes to its config, as a user's own checkpoint."""

    def write(model_type="llama", name="model", seed=0, **changes):
        write_tiny(model_type, seed, tmp_path / name, **changes)
        return tmp_path / name

    return write


@pytest.fixture
def quantize(llama_python, tmp_path):
    def run(whole, kind="Q4_0"):
        small, tool = tmp_path / f"{whole.stem}-{kind}.gguf", Path(llama_python).with_name("llama-quantize")
        subprocess.run([tool, whole, small, kind], check=True, capture_output=True)
        return small

    return run


@pytest.fixture
def briefly(monkeypatch):
    """Shorter inputs for the long and the pooled checks, in tests that run whole suites and are about other things."""
    brief = {"long_context": 300, "long_output": 40, "pooled": (16, 16), "pooled_length": 32, "probes_layers": False}
    whole = subject.effort_for
    monkeypatch.setattr(subject, "effort_for", lambda *given: replace(whole(*given), **brief))


@pytest.fixture(scope="module")
def bpe_file(tmp_path_factory):
    """Slower, but it has a real tokenizer and can be quantized."""
    return tiny_file("bpe", tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="module")
def bpe_server(bpe_file):
    with llama_server(bpe_file) as running:
        yield running
