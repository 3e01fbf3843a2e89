"""The files behind one model's name: the candidate, and the original that it is compared with."""

from __future__ import annotations

from pathlib import Path

from inferdiff.errors import NotRun, UsageError
from inferdiff.formats import facts
from inferdiff.formats.ctranslate2 import Ct2Folder
from inferdiff.formats.facts import Facts
from inferdiff.formats.ggml import GgmlFile
from inferdiff.formats.gguf import GgufFile, open_gguf
from inferdiff.formats.kinds import engine_of
from inferdiff.models import conversion
from inferdiff.models.facts import checkpoint_facts
from inferdiff.models.files import ModelFiles, resolve
from inferdiff.models.text import CheckpointText, Text, VocabularyText, text_of

Candidate = ModelFiles | Ct2Folder | GgufFile | GgmlFile


class Sources:
    def __init__(self, model: str, reference: str | None, scratch: Path, *, runs_weights: bool) -> None:
        """Without ``runs_weights``, a tokenizer is all that a checkpoint needs to have."""
        self.name = model
        self.given = _open(model, scratch, runs_weights)
        self.original: ModelFiles | None = self.given if isinstance(self.given, ModelFiles) else None
        if reference is not None:
            self.original = resolve(reference, scratch, generates=runs_weights)
        self.text = Text()
        if self.original:
            self.text = text_of(self.original)
        elif isinstance(self.given, Ct2Folder):
            self.text = VocabularyText(self.given)
        self.parameters: int = getattr(self.original or self.given, "parameters", 0)
        self._converted: dict[tuple[str, str], Candidate | NotRun] = {}
        if reference is not None and runs_weights:
            self._require_one_model(reference)

    def fetch_weights(self) -> None:
        for files in (self.original, self.given):
            if isinstance(files, ModelFiles):
                files.fetch_weights()

    def candidate(self, engine: str, dtype: str) -> Candidate:
        """The files that the engine runs, converted if they need to be."""
        if not isinstance(self.given, ModelFiles) or engine == "transformers":
            return self.given
        key = engine, dtype if engine == "llamacpp" else ""
        if key not in self._converted:
            self.given.fetch_weights()
            try:
                if engine == "llamacpp":
                    self._converted[key] = open_gguf(conversion.to_gguf(self.given, dtype))
                else:
                    self._converted[key] = Ct2Folder(conversion.to_ctranslate2(self.given))
            except NotRun as reason:
                self._converted[key] = reason.with_traceback(None)
        if isinstance(found := self._converted[key], NotRun):
            raise type(found)(str(found))
        return found

    def require_original(self) -> ModelFiles:
        if self.original is None:
            raise NotRun("there is no original to compare with: run `inferdiff compare ORIGINAL FILE`")
        return self.original

    def facts(self, files: Candidate) -> Facts:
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


def _open(model: str, scratch: Path, generates: bool) -> Candidate:
    path, engine = Path(model).expanduser(), engine_of(model)
    if engine == "transformers":
        return resolve(model, scratch, generates=generates)
    if engine == "llamacpp":
        return open_gguf(path)
    return Ct2Folder(path) if engine == "ctranslate2" else GgmlFile(path)
