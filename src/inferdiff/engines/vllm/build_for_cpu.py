"""Install vLLM from its makers' source into this interpreter, with those of its CPU kernels that dense models need.

PyPI has no wheel of its makers for a CPU, and its own build downloads oneDNN. This compiles eight of its kernel files
as they are. It runs by itself, without inferdiff.
"""

from __future__ import annotations

import os
import platform
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from importlib import metadata
from pathlib import Path

RELEASE = "0.33.0"
HEAD_SIZES = [64, 128]
_KERNELS = ("utils", "activation", "layernorm", "pos_encoding", "sampling_kernels", "spec_decode_utils", "cpu_isa")
_WANT_CUDA = ("xgrammar", "compressed-tensors")
"""Their requirements would bring Triton, or another torch."""
_ALSO = ("numba", "loguru", "apache-tvm-ffi==0.1.11")


def pip(*arguments: str | Path) -> None:
    variables = os.environ | {"VLLM_TARGET_DEVICE": "empty", "VLLM_VERSION_OVERRIDE": RELEASE}
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments], env=variables, check=True)


def start_compiling(source: Path, library: Path) -> subprocess.Popen[bytes]:
    folder, names = source / "csrc/cpu", [f"{name}.cpp" for name in (*_KERNELS, "cpu_attn")]
    dispatch = runpy.run_path(str(folder / "generate_cpu_attn_dispatch.py"))
    dispatch["HEAD_DIMS_32"][:], dispatch["HEAD_DIMS_16"][:] = HEAD_SIZES, []
    (folder / "cpu_attn_dispatch_generated.h").write_text(dispatch["generate_header_file"]())
    defined = set(re.findall(r"(\w+)\s*\([^;{]*\)\s*\{", "".join((folder / name).read_text() for name in names)))

    def if_defined(statement: re.Match[str]) -> str:
        return statement[0] if defined.issuperset(re.findall(r"&(?:\w+::)?(\w+)\s*\);", statement[0])) else ""

    bindings = re.sub(r'ops\.(def|impl)\(("[^"]*"|[^";])*;', if_defined, (folder / "torch_bindings.cpp").read_text())
    (whole := folder / "whole.cpp").write_text("".join(f'#include "{name}"\n' for name in names) + bindings)
    torch = Path(str(metadata.distribution("torch").locate_file("torch")))
    headers = (
        source / "csrc",
        torch / "include",
        torch / "include/torch/csrc/api/include",
        sysconfig.get_path("include"),
    )
    return subprocess.Popen(
        [
            *["g++", "-std=gnu++20", "-O1", "-w", "-shared", "-fPIC", "-fopenmp", "-mavx2", "-mf16c"],
            *["-DVLLM_CPU_EXTENSION", "-DVLLM_NUMA_DISABLED", "-DPy_LIMITED_API=3", *(f"-I{each}" for each in headers)],
            *[str(whole), f"-L{torch}/lib", "-ltorch", "-ltorch_cpu", "-lc10", "-o", str(library)],
        ]
    )


def main(scratch: Path) -> None:
    pip("download", "--no-deps", "--no-binary=vllm", "--no-build-isolation", "-d", scratch, f"vllm=={RELEASE}")
    subprocess.run(["tar", "-xzf", next(scratch.glob("vllm-*.tar.gz")), "-C", scratch], check=True)
    source, library = scratch / f"vllm-{RELEASE}", scratch / "kernels.so"
    with start_compiling(source, library) as compiler:
        lines = (
            line.partition("#")[0].strip() for line in (source / "requirements/common.txt").read_text().splitlines()
        )
        needed = list(filter(None, lines))
        pip("install", "--no-compile", *_ALSO, *(each for each in needed if not each.startswith(_WANT_CUDA)))
        alone = (each for each in needed if each.startswith(_WANT_CUDA))
        pip("install", "--no-compile", "--no-deps", "--no-build-isolation", *alone, source)
    if compiler.returncode:
        sys.exit("vLLM's kernels did not compile.")
    for name in ("_C", "_C_AVX2", "_C_AVX512"):  # it picks one by the CPU's features
        shutil.copy(library, Path(sysconfig.get_path("platlib"), "vllm", f"{name}.abi3.so"))


if __name__ == "__main__":
    if (sys.platform, platform.machine()) != ("linux", "x86_64") or not shutil.which("g++"):
        sys.exit("Building vLLM for a CPU needs Linux on x86-64, and g++ 12 or later.")
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
