"""What engines need on a host with a GPU, as far as a host without one can show it."""

import os
import subprocess
import sys
import zipfile

import pytest

import converted
from helpers import result_of
from inferdiff.cli import doctor
from inferdiff.core.errors import NotRun, UsageError
from inferdiff.engines.ctranslate2 import cublas
from inferdiff.engines.ctranslate2.refusals import refusable
from inferdiff.engines.registry import CATALOG, RECIPES
from inferdiff.worker import environments
from inferdiff.worker.environments import Recipe
from records import python, refusal
from reproducing import script_of

linux = pytest.mark.skipif(sys.platform != "linux", reason="NVIDIA's libraries and glibc's errors are those of Linux")
PROMPTS = "prompts_match_the_reference"
LOAD = "from inferdiff.engines.ctranslate2 import cublas\nassert cublas.load() is None\n"
# As the engine asks for it: by name alone.
WHICH = "import ctypes\nprint(ctypes.CDLL('libcublas.so.12').which())"
NO_STACK = """
import sys

class Loader:
    def find_spec(self, name, *_):
        if name == "ctranslate2":
            raise ImportError("libctranslate2.so.4.3.1: cannot enable executable stack as shared object requires")

sys.meta_path.insert(0, Loader())
"""


def library(folder, number):
    """A shared library under the name of cuBLAS 12, which tells which one it is."""
    folder.mkdir(parents=True)
    command = ["cc", "-shared", "-fPIC", "-xc", "-", f"-Wl,-soname,{cublas.LIBRARY}", "-o", folder / cublas.LIBRARY]
    subprocess.run(command, input=f"int which(void) {{ return {number}; }}", text=True, check=True)
    return folder


def loaded(code, site, system=""):
    """Which library the code loads, with ``site`` among Python's packages. None if it is one of this machine's own."""
    first = f"import contextlib, ctypes, os, sys\nsys.path.insert(0, {str(site)!r})\n"
    run = python("-c", first + code + WHICH, env=os.environ | {"LD_LIBRARY_PATH": str(system)})
    if "undefined symbol: which" in run.stderr:
        return None
    assert run.returncode == 0, run.stderr
    return int(run.stdout)


@pytest.fixture
def from_the_wheel():
    """What ``loaded`` gives where only the wheel was added: a system's own library comes first."""
    has_one = python("-c", WHICH, env=os.environ | {"LD_LIBRARY_PATH": ""}).stderr.count("undefined symbol: which")
    return None if has_one else 1


@linux
@pytest.mark.slow
def test_cublas_comes_from_the_loaders_path_or_else_from_nvidias_wheel(from_the_wheel, tmp_path):
    library(tmp_path / "site/nvidia/cublas/lib", 1)
    assert loaded(LOAD, tmp_path / "site") == from_the_wheel
    assert loaded(LOAD, tmp_path / "site", library(tmp_path / "system", 2)) == 2


@linux
@pytest.mark.slow
def test_a_script_for_a_gpu_loads_cublas_too(from_the_wheel, tiny_folder, tmp_path):
    wrong = converted.ctranslate2_of(original := tiny_folder(), tmp_path / "ct2", rotary_base=lambda base: base / 500)
    result = result_of(wrong, PROMPTS, reference=str(original), diagnose=0)
    assert "cublas" not in script_of(result, tmp_path).read_text()
    result.device = "cuda"
    code = "import runpy\nwith contextlib.suppress(SystemExit, RuntimeError), contextlib.redirect_stdout(sys.stderr):\n"
    code += f"    runpy.run_path({str(script_of(result, tmp_path))!r})\n"
    library(tmp_path / "site/nvidia/cublas/lib", 1)
    assert loaded(code, tmp_path / "site") == from_the_wheel


@pytest.mark.parametrize(("content", "advice"), [(None, "pip install"), (b"cut off", "pip install --force-reinstall")])
def test_without_cublas_the_reason_names_the_wheel_and_the_interpreter(content, advice, monkeypatch, tmp_path):
    monkeypatch.setattr(cublas, "LIBRARY", name := "libcublas.so.0")  # which no machine has
    monkeypatch.setattr(cublas, "load", cublas.load.__wrapped__)
    monkeypatch.syspath_prepend(tmp_path)
    if content:
        (folder := tmp_path / "nvidia/cublas/lib").mkdir(parents=True)
        (folder / name).write_bytes(content)
    with pytest.raises(NotRun) as reason, refusable("A call"):
        raise RuntimeError(f"Library {name} is not found or cannot be loaded")
    assert str(reason.value).endswith(f"Run: {sys.executable} -m {advice} nvidia-cublas-cu12")


@pytest.fixture
def gpu(tmp_path, monkeypatch):
    """Sets whether the driver's tool lists a GPU. pip sees only the wheels of the test, and the cache is empty."""
    settings = {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": tmp_path}
    settings |= {"INFERDIFF_CACHE": tmp_path / "cache", "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    for name, value in settings.items():
        monkeypatch.setenv(name, str(value))

    def listed(there):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nexit {0 if there else 6}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    return listed


def write_wheel(folder, name, version="1", code="", requires=None):
    info = f"{name}-{version}.dist-info"
    needs = f"Requires-Dist: {requires}\n" if requires else ""
    files = {f"{name}.py": code, f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"}
    files[f"{info}/METADATA"] = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}"
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        for path, text in (files | {f"{info}/RECORD": "".join(f"{path},,\n" for path in files)}).items():
            wheel.writestr(path, text)


def test_a_worker_gets_its_packages_for_a_gpu_only_where_there_is_one(gpu, tmp_path):
    write_wheel(tmp_path, "for_cuda")
    for there in (False, True):
        gpu(there)
        interpreter = environments.set_up("one", Recipe(None, borrows=("pip",), with_gpu=("for_cuda",)))
        assert (subprocess.run([interpreter, "-c", "import for_cuda"], capture_output=True).returncode == 0) == there
    assert RECIPES["ctranslate2-flash"].with_gpu == (cublas.PACKAGE,)


def test_a_worker_that_would_hide_the_users_torch_is_refused(gpu, tmp_path):
    write_wheel(tmp_path, "torch", "0.1")
    write_wheel(tmp_path, "pinning", requires="torch==0.1")
    with pytest.raises(UsageError, match="a torch that would hide yours"):
        environments.set_up("one", Recipe(None, pip=(("pinning",),), inherits=True, borrows=("pip",)))
    assert python("-c", "import torch; torch.ones(1)").returncode == 0


def test_the_worker_for_cuda_needs_a_gpu_and_is_the_one_that_a_gpu_gets(gpu, capsys, monkeypatch):
    gpu(False)
    assert "lists no GPU" in refusal(capsys, "worker", "llamacpp-cuda")
    monkeypatch.setattr(plugin := CATALOG["llamacpp"], "is_installed", lambda: False)
    made = []
    for name in ("llamacpp", "llamacpp-cuda"):
        monkeypatch.setitem(plugin.recipes, name, Recipe(None, borrows=("pip",)))
        made.append(str(environments.set_up(name, plugin.recipes[name])))
        assert [plugin.host(None, 1, device).worker.python for device in ("cpu", "cuda:1")] == [made[0], made[-1]]


def test_the_old_ctranslate2_has_no_wheel_for_a_new_python(gpu, capsys, monkeypatch):
    gpu(True)
    monkeypatch.setattr(doctor, "_try_model", lambda *_: None)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "version_info", (3, 13, 0))
        said = refusal(capsys, "worker", "ctranslate2-flash")
        doctor._try_builds("ctranslate2", "cuda")
    for text in (said, capsys.readouterr().out):
        assert "ctranslate2==4.3.1 has no wheel for Python 3.13" in text
        assert "pip install ctranslate2==4.3.1 'numpy<2' 'setuptools<80' nvidia-cublas-cu12" in text


@linux
def test_a_library_that_a_new_glibc_refuses_is_not_called_missing(gpu, tmp_path, python_with):
    reason = result_of("tiny:llama", PROMPTS, engines=["ctranslate2"], python=python_with(NO_STACK)).reason
    assert ("glibc refuses from 2.41 on" in reason, "missing" in reason) == (True, False)
    write_wheel(tmp_path, "old", code=f"{NO_STACK}import ctranslate2")
    with pytest.raises(UsageError, match=r"Cannot set up one: its library asks for an executable stack"):
        environments.set_up("one", Recipe("old", pip=(("old",),), borrows=("pip",)))


@pytest.mark.slow
def test_llama_cpp_for_a_cpu_names_the_worker_for_cuda(llama_python, tiny_folder, tmp_path):
    host = CATALOG["llamacpp"].host(llama_python, 120)
    file = converted.gguf_of(tiny_folder(), tmp_path / "model.gguf")
    try:
        with pytest.raises(NotRun, match="inferdiff worker llamacpp-cuda"):
            host.build("inferdiff.engines.llamacpp.engine:LlamaCppEngine", file, "cuda", None)
    finally:
        host.worker.close()
