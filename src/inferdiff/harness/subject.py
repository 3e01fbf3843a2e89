"""The model under test, loaded: its engine, its reference and the inputs that suit it."""

from __future__ import annotations

import gc
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from inferdiff.engines.base import Engine, Reference
from inferdiff.engines.transformers.engine import TransformersEngine
from inferdiff.engines.transformers.reference import TransformersReference
from inferdiff.errors import NotRun, UsageError
from inferdiff.harness.effort import effort_for
from inferdiff.harness.inputs import Inputs
from inferdiff.harness.prompts import read_prompts
from inferdiff.judge.floor import distance
from inferdiff.models import memory
from inferdiff.models.files import ModelFiles, resolve
from inferdiff.models.text import Text
from inferdiff.options import DTYPES, Options
from inferdiff.trace import Forced


@dataclass(frozen=True)
class Target:
    model: str
    engine: str
    device: str
    dtype: str

    def __str__(self) -> str:
        return f"{self.model}-{self.engine}-{self.device}-{self.dtype}"


@dataclass(frozen=True)
class Subject:
    target: Target
    options: Options
    files: ModelFiles
    text: Text
    engine: Engine
    reference: Reference
    inputs: Inputs


class Loader:
    """Holds one subject at a time. Checks are ordered so that each is loaded once."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._scratch = tempfile.TemporaryDirectory(prefix="inferdiff-")
        self._prompts = read_prompts(options.prompts) if options.prompts else None
        self._models: dict[str, tuple[ModelFiles, Text]] = {}
        self._target: Target | None = None
        self._loaded: Subject | NotRun | None = None

    def prepare(self, model: str, device: str) -> None:
        """Fetch a model, unless it cannot be checked. Raises ``UsageError`` before any check has run."""
        if model in self._models:
            return
        files = resolve(model, Path(self._scratch.name))
        # A dtype that the user named must fit. Of the default ones, the smallest is enough.
        for dtype in self._options.dtypes or DTYPES[-1:]:
            if reason := _too_large(files, device, dtype):
                advice = " --dtype bfloat16 needs half of that." if dtype == "float32" else ""
                raise UsageError(f"{model} is too large: {reason}.{advice}")
        text = Text(files)
        if self._prompts and not text.can_encode:
            raise UsageError(f"{model} has no tokenizer, so it cannot read {self._options.prompts}.")
        files.fetch_weights()
        self._models[model] = files, text

    def load(self, target: Target) -> Subject:
        if target != self._target:
            self._release()
            try:
                self._loaded = self._load(target)
            except NotRun as reason:
                self._loaded = reason.with_traceback(None)
            self._target = target
        if isinstance(self._loaded, NotRun):
            raise NotRun(str(self._loaded))
        assert self._loaded is not None
        return self._loaded

    def close(self) -> None:
        self._target = self._loaded = None
        self._scratch.cleanup()

    def _release(self) -> None:
        large = isinstance(self._loaded, Subject) and self._loaded.files.parameters > 1_000_000
        self._target = self._loaded = None
        if large:
            gc.collect()
            torch.cuda.empty_cache()

    def _load(self, target: Target) -> Subject:
        self.prepare(target.model, target.device)
        files, text = self._models[target.model]
        device, dtype = target.device, target.dtype
        if reason := _too_large(files, device, dtype):
            raise NotRun(f"the model is too large: {reason}")
        resident = memory.needed_bytes(files.parameters, dtype, resident_truth=True) < memory.free_bytes(device)
        engine = TransformersEngine(files.folder, device, dtype)
        reference = TransformersReference(files.folder, device, dtype, resident_truth=resident)
        effort = effort_for(self._options, files.parameters, device, dtype)
        inputs = Inputs(engine.info, text, effort, self._options.seed, self._prompts)
        _require_attention_to_input(reference, inputs)
        return Subject(target, self._options, files, text, engine, reference, inputs)


def _too_large(files: ModelFiles, device: str, dtype: str) -> str | None:
    needed, free = memory.needed_bytes(files.parameters, dtype), memory.free_bytes(device)
    if needed <= free:
        return None
    return (
        f"{files.parameters:,} parameters in {dtype} need about {needed / 1e9:,.1f} GB for the engine and its "
        f"reference, and {device} has {free / 1e9:,.1f} GB free"
    )


def _require_attention_to_input(reference: Reference, inputs: Inputs) -> None:
    """A model that ignores its prompt agrees with itself on every path, which proves nothing."""
    size = inputs.info.vocabulary
    one, other = ((size // 2 + shift, size // 3 + shift, size // 4 + shift) for shift in (0, 1))
    logits = [reference.next_logits(prompt, [(size // 5,)], Forced(1))[0] for prompt in (one, other)]
    if np.isfinite(logits[0].max()) and distance(*logits)[0] <= 1e-6 * max(float(logits[0].max()), 1.0):
        raise NotRun("the model's output does not depend on its prompt, so no comparison could fail")
