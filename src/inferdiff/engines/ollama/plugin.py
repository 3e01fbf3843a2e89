"""Ollama as an engine: a server of its own, with a home of its own, into which the model is imported."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from inferdiff.core.errors import NotRun, UsageError
from inferdiff.core.options import Options
from inferdiff.engines.hosts import Host
from inferdiff.engines.llamacpp.plugin import LlamaCpp
from inferdiff.engines.plugin import A_DAY, CHECKPOINT, Load, Variety, capabilities
from inferdiff.engines.server.process import LOOPBACK
from inferdiff.engines.server.started import MODEL, Command, Started
from inferdiff.models.kinds import Name
from inferdiff.models.schemes import split_name
from inferdiff.worker import environments

_OURS = ("OLLAMA_HOST", "OLLAMA_MODELS", "OLLAMA_NO_CLOUD")
_IMPORTED = ("*.json", "*.safetensors", "*.model", "*.jinja")


class Ollama(Started):
    name, title, module = "ollama", "Ollama", "ollama"
    install = "started for --engine ollama: put ollama on the PATH, or run `inferdiff worker ollama`"
    formats = (CHECKPOINT, "gguf")
    offers = capabilities("weights requests serving chat sampling")
    recipes = {
        "ollama": environments.Recipe(
            None,
            conda=("ollama=0.24.0=cpu*",),
            program="ollama",
            on_a_gpu=environments.Recipe(None, conda=("ollama=0.24.0=cuda*",), program="ollama"),
        )
    }

    def variety(self, model: str, options: Options) -> Variety:
        """It imports a checkpoint in 16 bits of its own choice."""
        is_a_file = split_name(model)[1] or LlamaCpp().owns(Name(model))
        return LlamaCpp().variety(model, options)[0] if is_a_file else ("16-bit",), (), self.offers

    def runs_as_stored(self, model: str) -> bool:
        return True

    def lora_offer(self, options: Options) -> frozenset[str]:
        return frozenset()

    def check_options(self, options: Options) -> None:
        super().check_options(options)
        if self.name in options.engines and options.python:
            raise UsageError("Ollama needs no interpreter, so leave out --python. The one on the PATH comes first.")

    def is_installed(self) -> bool:
        return shutil.which("ollama") is not None

    def _program(self) -> str:
        if found := shutil.which("ollama") or environments.existing(self.name, self.recipes[self.name]):
            return str(found)
        raise NotRun("Ollama is missing: put ollama on the PATH, or run `inferdiff worker ollama`")

    def release(self, host: Host, options: Options) -> str | None:
        """It would also ask a server for its version, so it is told of a port at which none can be."""
        nowhere = {"OLLAMA_HOST": f"{LOOPBACK}:0", "HOME": "/"}
        said = subprocess.run([self._program(), "--version"], env=nowhere, capture_output=True, text=True).stdout
        return next(reversed(re.findall(r"version is (\S+)", said)), None)

    def check_arguments(self, arguments: Sequence[str]) -> None:
        for word in arguments:
            if not re.match(r"OLLAMA_[A-Z_]+=", word) or word.startswith(_OURS):
                raise UsageError(
                    f"For Ollama, --server-args has variables such as OLLAMA_FLASH_ATTENTION=1, but for "
                    f"{', '.join(_OURS)}. {word!r} is none."
                )

    def command(self, load: Load, arguments: Sequence[str], port: int, scratch: Path) -> Command:
        variables = {"OLLAMA_NUM_PARALLEL": "4", "OLLAMA_KEEP_ALIVE": "-1"}
        variables |= {name: value for name, _, value in (word.partition("=") for word in arguments)}
        variables |= {"HOME": str(scratch), "OLLAMA_MODELS": str(scratch / "models")}
        variables |= {"OLLAMA_HOST": f"{LOOPBACK}:{port}", "OLLAMA_NO_CLOUD": "1"}
        variables |= {"CUDA_VISIBLE_DEVICES": "-1"} if load.device == "cpu" else {}
        return Command([self._program(), "serve"], variables)

    def without(self, load: Load, arguments: Sequence[str]) -> Mapping[str, Sequence[str]]:
        off = {"parallel requests": "OLLAMA_NUM_PARALLEL=1", "flash attention": "OLLAMA_FLASH_ATTENTION=0"}
        return {name: [*arguments, setting] for name, setting in off.items() if setting not in arguments}

    def prepare(self, load: Load, command: Command, scratch: Path) -> None:
        """As a user would, with a Modelfile that only names the model. It follows no link, so the files are copied."""
        given, source = load.artifact.path, scratch / "source"
        if given.is_dir():
            source.mkdir()
            for file in (file for pattern in _IMPORTED for file in given.glob(pattern)):
                shutil.copyfile(file, source / file.name)
        else:
            source.symlink_to(given.resolve())
        threads = os.environ.get("OMP_NUM_THREADS", "")  # it would take every core, whatever else runs
        (scratch / "Modelfile").write_text(
            "FROM ./source\n" + f"PARAMETER num_thread {threads}\n" * threads.isdecimal()
        )
        run = subprocess.run(
            [self._program(), "create", MODEL],
            cwd=scratch.resolve(),
            env=command.variables,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=A_DAY,
        )
        shutil.rmtree(source, ignore_errors=True)
        if run.returncode:
            raise NotRun(f"Ollama does not import this model: {run.stderr.rpartition('Error: ')[2].strip()[:300]}")
