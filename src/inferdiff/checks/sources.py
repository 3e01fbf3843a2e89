"""The files behind one model's name: the candidate, and the original that it is compared with."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from inferdiff.checks.quantization.making import quantized
from inferdiff.core.errors import Crash, NotRun, UsageError
from inferdiff.engines.pairing import Target
from inferdiff.engines.server import assumptions
from inferdiff.engines.server.describing import Served
from inferdiff.engines.server.text import text_of_server
from inferdiff.models import conversion, facts
from inferdiff.models.checkpoint_facts import checkpoint_facts
from inferdiff.models.ctranslate2 import Ct2Folder
from inferdiff.models.facts import Facts
from inferdiff.models.files import ModelFiles
from inferdiff.models.ggml import GgmlFile
from inferdiff.models.gguf.file import GgufFile, open_gguf
from inferdiff.models.kinds import engine_of
from inferdiff.models.schemes import split_name
from inferdiff.models.text import CheckpointText, Text, VocabularyText, text_of

Candidate = ModelFiles | Ct2Folder | GgufFile | GgmlFile


class Sources:
    def __init__(
        self,
        model: str,
        reference: str | None,
        find: Callable[[str], ModelFiles],
        *,
        runs_weights: bool,
        served: Served | None = None,
    ) -> None:
        """``find`` resolves the name of a checkpoint. A server's files are taken to be those of its reference."""
        self.name = model
        base, self._scheme = split_name(model)
        self.given: Candidate | Served
        if served:
            self.given = served if reference is None else _open(reference, find)
        else:
            self.given = _open(base, find)
        checkpoint = self.given if isinstance(self.given, ModelFiles) else None
        self.original: ModelFiles | None = None if checkpoint is None or checkpoint.packed else checkpoint
        if reference is not None and not served:
            self.original = find(reference)
        self.text = Text()
        if tokenized := self.original or checkpoint:
            self.text = text_of(tokenized)
        elif isinstance(self.given, Ct2Folder):
            self.text = VocabularyText(self.given)
        elif served:
            self.text = text_of_server(served)
        self.parameters: int = getattr(self.original or self.given, "parameters", 0)
        self._converted: dict[tuple[str, str], Candidate | NotRun] = {}
        if reference is not None and served:
            assumptions.require_same_model(served, reference, self.facts(self.given), self.given)
        elif reference is not None and runs_weights:
            self._require_one_model(reference)

    @cached_property
    def model_type(self) -> str | None:
        """The architecture, as transformers names it."""
        files = self.original or self.given
        if not isinstance(files, ModelFiles) or not files.parameters:
            return None
        return str(json.loads((files.folder / "config.json").read_bytes())["model_type"])

    def fetch_weights(self) -> None:
        for files in (self.original, self.given):
            if isinstance(files, ModelFiles):
                files.fetch_weights()

    def candidate(self, target: Target, dtype: str, python: str | None) -> Candidate:
        """The files that the engine runs, converted or quantized if they need to be."""
        given, engine = self.given, target.engine
        if isinstance(given, Served):
            raise NotRun(f"there is no reference: {assumptions.needs_reference(given)}")
        if not isinstance(given, ModelFiles) or given.packed:
            return given
        if not self._scheme and engine not in ("llamacpp", "ctranslate2"):
            return given
        key = ("", "") if self._scheme else (engine, dtype if engine == "llamacpp" else "")
        if key not in self._converted:
            given.fetch_weights()
            try:
                if self._scheme:
                    python = python if engine == self._scheme.engine else None
                    self._converted[key] = quantized(given, self.text, self._scheme, target.device, python)
                elif engine == "llamacpp":
                    self._converted[key] = open_gguf(conversion.to_gguf(given, dtype))
                else:
                    self._converted[key] = Ct2Folder(conversion.to_ctranslate2(given))
            except NotRun as reason:
                self._converted[key] = reason.with_traceback(None)
            except Crash as crash:
                self._converted[key] = NotRun(f"quantizing failed: {crash.reason}")
        if isinstance(found := self._converted[key], NotRun):
            raise type(found)(str(found))
        return found

    def require_original(self) -> ModelFiles:
        if self.original is None:
            raise NotRun("there is no original to compare with: run `inferdiff compare ORIGINAL FILE`")
        return self.original

    def facts(self, files: Candidate | Served) -> Facts:
        if isinstance(files, Served):
            return assumptions.facts_of(files)
        if not isinstance(files, ModelFiles):
            return files.facts()
        own = self.text.tokenizer if files is self.original and isinstance(self.text, CheckpointText) else None
        return checkpoint_facts(files.folder, {role: getattr(own, f"{role}_token_id", None) for role in ("bos", "eos")})

    def _require_one_model(self, reference: str) -> None:
        ours, theirs = self.facts(self.require_original()), self.facts(self.given)
        if differing := [name for name in facts.differences(ours, theirs) if name in facts.IDENTITY]:
            listed = "; ".join(f"{name} {ours[name]} against {theirs[name]}" for name in differing)
            other = " --suite tokenization compares their tokenizers alone." * isinstance(self.given, GgufFile)
            raise UsageError(f"{reference} and {self.name} are different models: {listed}.{other}")


def _open(model: str, find: Callable[[str], ModelFiles]) -> Candidate:
    path, engine = Path(model).expanduser(), engine_of(model)
    if engine in ("transformers", "gptqmodel"):
        return find(model)
    if engine == "llamacpp":
        return open_gguf(path)
    return Ct2Folder(path) if engine == "ctranslate2" else GgmlFile(path)
