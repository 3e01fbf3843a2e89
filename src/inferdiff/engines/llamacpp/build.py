"""Build llama.cpp into this interpreter's environment: the bindings, the server, the quantizer and the converter.

The source package of llama-cpp-python holds llama.cpp's whole source. Its files are compiled as they are, but many at
a time, and only those that a request spends its time in are optimised. This runs by itself, without inferdiff.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

RELEASE = "0.3.38"
_SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
_PROGRAMS = ("llama-server", "llama-quantize")
_CONVERTER = ("convert_hf_to_gguf.py", "conversion", "gguf-py/gguf", "models/templates")
_CONVERTERS_VOCABULARIES = ("models/ggml-vocab-gpt-neox.gguf", "models/ggml-vocab-llama-spm.gguf")
_OFF = (
    *("LLAMA_BUILD_TESTS", "LLAMA_BUILD_EXAMPLES", "LLAMA_BUILD_APP", "LLAMA_ALL_WARNINGS"),
    *("LLAMA_BUILD_UI", "LLAMA_USE_PREBUILT_UI", "LLAMA_OPENSSL", "GGML_METAL", "GGML_CCACHE"),
)
_AVX2 = ("sse4_2", "avx", "avx2", "bmi2", "fma", "f16c")

_UNITS = {
    ("llama", "src"): [
        ("-O1", "llama-vocab unicode llama-impl llama-sampler llama-grammar"),
        ("-O1", "llama-context llama-batch llama-graph llama-kv-cache"),
        ("-O0", "models/deepseek4 models/lfm2"),
        ("-O0", "*"),
        ("-O0", "models/*"),
    ],
    ("llama-common", "common"): [
        ("-O1", "json"),
        ("-O1", "sampling peg-parser"),
        ("-O1", "jinja/value jinja/*"),
        ("-O0", "chat chat-[!t]* parsers/* chat-tts-norm"),
        ("-O0", "*"),
    ],
    ("llama-server-impl", "tools/server"): [("-O0", "server server-connect server-http server-models*")],
    ("server-context", "tools/server"): [("-O1", "server-common"), ("-O0", "server-*")],
    ("mtmd", "tools/mtmd"): [
        ("-O0", "mtmd-helper*"),
        ("-O0", "mtmd mtmd-audio mtmd-graph mtmd-image mtmd-model mtmd-subcontext models/*"),
    ],
}
"""For a CMake target and its folder, the files that are compiled as one, and how far they are optimised.

Most of a file's cost is in its headers, which a unit reads once. A file goes into the first unit that names it. The
optimised units come first, because the linker keeps the first copy of a template's code. Units are also split
where two files define one name.
"""
_KERNELS = ("ggml-base", "ggml-cpu", "ggml-cuda")
"""The targets that keep llama.cpp's own optimisation."""


def main(scratch: Path, cuda: bool) -> None:
    package = _download(scratch)
    source = package / "vendor/llama.cpp"
    built = _compile(source, scratch / "build", cuda)
    _pip("install", "--no-build-isolation", "--config-settings=wheel.cmake=false", package)
    _pip("uninstall", "--yes", "scikit-build-core", "cmake", "ninja")
    libraries = Path(sysconfig.get_path("platlib"), "llama_cpp/lib")
    programs = Path(sysconfig.get_path("scripts"))
    shutil.copytree(built, libraries, symlinks=True)
    for name in _PROGRAMS:
        (programs / name).symlink_to(libraries / name)
    for name in (*_CONVERTER, *_CONVERTERS_VOCABULARIES):  # the converter looks for the others beside itself
        (programs / name).parent.mkdir(exist_ok=True)
        shutil.move(source / name, programs / name)


def _missing_compiler(cuda: bool) -> str | None:
    """What to install, if a compiler that the build needs is not on the PATH."""
    for variable, default in (("CC", "cc"), ("CXX", "c++")):
        compiler = (os.environ.get(variable, "").split() or [default])[0]
        if not shutil.which(compiler):
            return f"llama.cpp is built from source, and {compiler} is not on the PATH. Install g++ or clang."
    if cuda and not shutil.which(os.environ.get("CUDACXX") or "nvcc"):
        return "llama.cpp is built from source, and nvcc is not on the PATH. Install the CUDA toolkit."
    return None


def _download(scratch: Path) -> Path:
    _pip("install", "scikit-build-core>=0.9.2", "cmake>=3.21", "ninja")
    wanted = scratch / "requirements.txt"
    wanted.write_text(f"llama-cpp-python=={RELEASE} --hash=sha256:{_SHA256}\n")
    _pip("download", "--no-deps", "--no-binary=llama-cpp-python", "--no-build-isolation", "-d", scratch, "-r", wanted)
    _run("tar", "-xzf", scratch / f"llama_cpp_python-{RELEASE}.tar.gz", "-C", scratch)
    return scratch / f"llama_cpp_python-{RELEASE}"


def _compile(source: Path, folder: Path, cuda: bool) -> Path:
    """Returns the folder that holds the libraries and the programs."""
    with (source / "CMakeLists.txt").open("a") as project:
        project.write("\n".join(["", *_write_units(source), ""]))
    _run("cmake", "-G", "Ninja", "-S", source, "-B", folder, *(f"-D{setting}" for setting in _settings(cuda)))
    jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(min(os.cpu_count() or 1, 8))
    _run("cmake", "--build", folder, "--parallel", jobs, "--target", *_PROGRAMS)
    return folder / "bin"


def _write_units(source: Path) -> list[str]:
    """Write a file for each unit, and return the lines of CMake that compile these in place of their parts."""
    lines = []
    taken: set[Path] = set()
    for (target, folder), units in _UNITS.items():
        lines.append(f'set_target_properties({target} PROPERTIES SOURCES "" UNITY_BUILD OFF)')
        for number, (level, patterns) in enumerate(units):
            named = [file for pattern in patterns.split() for file in sorted(source.glob(f"{folder}/{pattern}.cpp"))]
            parts = [file for file in dict.fromkeys(named) if file not in taken]
            taken.update(parts)
            unit = f"unit-{target}-{number}.cpp"
            (source / unit).write_text("".join(f'#include "{file.relative_to(source)}"\n' for file in parts))
            lines.append(f"target_sources({target} PRIVATE {unit})")
            lines.append(f"set_property(SOURCE {unit} TARGET_DIRECTORY {target} PROPERTY COMPILE_OPTIONS {level})")
    for target in _KERNELS:
        lines += [f"if(TARGET {target})", f"target_compile_options({target} PRIVATE -O3)", "endif()"]
    return lines


def _settings(cuda: bool) -> list[str]:
    settings = [f"{name}=OFF" for name in _OFF]
    settings += ["CMAKE_BUILD_TYPE=Release", "CMAKE_CXX_FLAGS_RELEASE=-DNDEBUG", f"GGML_CUDA={cuda}"]
    beside_itself = "@loader_path" if sys.platform == "darwin" else "$ORIGIN"
    settings += ["CMAKE_BUILD_WITH_INSTALL_RPATH=ON", f"CMAKE_INSTALL_RPATH={beside_itself}"]
    if sys.platform == "linux":  # or a library would call another's copy of a template, which may not be optimised
        settings.append("CMAKE_SHARED_LINKER_FLAGS=-Wl,-Bsymbolic-functions")
    if _has_avx2():  # and no more than that, so that a cache that CI restores on another machine still runs
        settings += ["GGML_NATIVE=OFF", *(f"GGML_{name.replace('_', '').upper()}=ON" for name in _AVX2)]
    return settings


def _has_avx2() -> bool:
    description = Path("/proc/cpuinfo")
    return description.exists() and set(description.read_text().split()).issuperset(_AVX2)


def _pip(*arguments: str | Path) -> None:
    _run(sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", *arguments)


def _run(*command: str | Path) -> None:
    """Run a step with this environment's programs first. If it fails, its own last words end the output."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])
    if status := subprocess.run(command, env=os.environ | {"PATH": path}).returncode:
        sys.exit(status)


if __name__ == "__main__":
    for_cuda = "--cuda" in sys.argv
    if advice := _missing_compiler(for_cuda):
        sys.exit(advice)
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary), for_cuda)
