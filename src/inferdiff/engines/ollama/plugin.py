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
from inferdiff.engines.capabilities import capabilities
from inferdiff.engines.hosts import Host
from inferdiff.engines.llamacpp.plugin import LlamaCpp
from inferdiff.engines.mixins import HasPinnedBuilds
from inferdiff.engines.plugin import CHECKPOINT, CONVERSION_TIMEOUT, Load, Support
from inferdiff.engines.server.process import LOOPBACK
from inferdiff.engines.server.programs.ollama import OllamaServe
from inferdiff.engines.server.started import MODEL, EnginesServer
from inferdiff.models.kinds import Name
from inferdiff.models.schemes import split_name
from inferdiff.worker import environments

_RESERVED_VARIABLES = ("OLLAMA_HOST", "OLLAMA_MODELS", "OLLAMA_NO_CLOUD")
_IMPORTED = ("*.json", "*.safetensors", "*.model", "*.jinja")


class Ollama(EnginesServer, HasPinnedBuilds):
    name = module = "ollama"
    title = "Ollama"
    program = OllamaServe()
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

    def support_for(self, model: str, options: Options) -> Support:
        """It runs a GGUF file as it is stored, and imports a checkpoint in 16 bits of its own choice."""
        llamacpp = LlamaCpp()
        _, scheme = split_name(model)
        if scheme or llamacpp.owns(Name(model)):
            offers = self.offers
            if options.reference and not scheme:  # the reference reads a quantized file's norms, right or wrong
                offers |= capabilities("converted own_weights")
            return Support(llamacpp.support_for(model, options).dtypes, offers)
        return Support(("16-bit",), self.offers)

    def runs_as_stored(self, model: str) -> bool:
        return True

    def check_options(self, options: Options) -> None:
        super().check_options(options)
        if self.name in options.engines and options.python:
            raise UsageError("Ollama needs no interpreter, so leave out --python. The one on the PATH comes first.")

    def is_installed(self) -> bool:
        return shutil.which("ollama") is not None

    def _program(self) -> str:
        if program := shutil.which("ollama") or environments.existing(self.name, self.recipes[self.name]):
            return str(program)
        raise NotRun("Ollama is missing: put ollama on the PATH, or run `inferdiff worker ollama`")

    def release(self, host: Host, options: Options) -> str | None:
        """``ollama --version`` also asks a server for its version, so it is told of a port at which none can be."""
        nowhere = {"OLLAMA_HOST": f"{LOOPBACK}:0", "HOME": "/"}
        run = subprocess.run([self._program(), "--version"], env=nowhere, capture_output=True, text=True)
        versions: list[str] = re.findall(r"version is (\S+)", run.stdout)
        return versions[-1] if versions else None

    def check_arguments(self, arguments: Sequence[str]) -> None:
        for word in arguments:
            if not re.match(r"OLLAMA_[A-Z_]+=", word) or word.startswith(_RESERVED_VARIABLES):
                raise UsageError(
                    f"For Ollama, --server-args has variables such as OLLAMA_FLASH_ATTENTION=1, but for "
                    f"{', '.join(_RESERVED_VARIABLES)}. {word!r} is none."
                )

    def command(self, load: Load, arguments: Sequence[str]) -> Sequence[str]:
        variables = ["OLLAMA_NUM_PARALLEL=4", "OLLAMA_KEEP_ALIVE=-1", *arguments]
        if load.device == "cpu":
            variables.append("CUDA_VISIBLE_DEVICES=-1")
        return [*variables, self._program(), "serve"]

    def variables(self, load: Load, scratch: Path) -> Mapping[str, str]:
        return {"HOME": str(scratch), "OLLAMA_MODELS": str(scratch / "models")}

    def prepare(self, load: Load, scratch: Path, environment: Mapping[str, str]) -> None:
        """Import the model as a user would, with a Modelfile that only names it."""
        model = load.artifact.path
        source = scratch / "source"
        if model.is_dir():  # Ollama follows no link within a folder, so the files are copied
            source.mkdir()
            for pattern in _IMPORTED:
                for file in model.glob(pattern):
                    shutil.copyfile(file, source / file.name)
        else:
            source.symlink_to(model.resolve())
        modelfile = "FROM ./source\n"
        threads = os.environ.get("OMP_NUM_THREADS", "")
        if threads.isdecimal():  # it would take every core, whatever else runs
            modelfile += f"PARAMETER num_thread {threads}\n"
        (scratch / "Modelfile").write_text(modelfile)
        run = subprocess.run(
            [self._program(), "create", MODEL],
            cwd=scratch.resolve(),
            env=environment,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=CONVERSION_TIMEOUT,
        )
        shutil.rmtree(source, ignore_errors=True)
        if run.returncode:
            raise NotRun(f"Ollama does not import this model: {run.stderr.rpartition('Error: ')[2].strip()[:300]}")
