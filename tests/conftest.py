import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import converted
from inferdiff import cache
from inferdiff.models.tiny import write_tiny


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
