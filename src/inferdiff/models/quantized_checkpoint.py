"""A quantized checkpoint as an artifact: its weights as transformers holds them, dequantized."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from inferdiff.core.trace import Precision
from inferdiff.models import conversion, weights
from inferdiff.models.artifact import Artifact, Weights
from inferdiff.models.checkpoint_source import CheckpointSource
from inferdiff.models.files import ModelFiles
from inferdiff.models.parameters import Parameters
from inferdiff.models.quantized.methods import reader_of
from inferdiff.models.safetensor_files import require_shards
from inferdiff.models.stored_weights import Grid, StoredWeights


class QuantizedCheckpoint(ModelFiles):
    def __init__(self, files: ModelFiles) -> None:
        super().__init__(files.name, files.folder, files.parameters, files.on_hub)
        self.reader = reader_of(files.name, files.folder)

    def fetch_weights(self, patterns: Sequence[str] = ("model*.safetensors", "*.safetensors")) -> None:
        super().fetch_weights(patterns)
        require_shards(self.folder)
        self.reader.files  # noqa: B018 (refuses a damaged file)

    def precision(self, dtype: str) -> Precision:
        return Precision(dtype, self.reader.activations or dtype, self.reader.cache or dtype)

    def input_limits(self, original: Path) -> dict[str, float]:
        if not self.reader.activations:
            return {}
        stored = Parameters(weights.skeleton(original), self.reader).sources
        return {
            name.removesuffix(".weight"): self.reader.input_limit(key) if self.reader.grid(key) else 0.0
            for name, (key, *_) in stored.items()
            if name.endswith(".weight")
        }

    def held_weights(self, original: Path, dtype: str) -> Weights:
        """All of its weights, since AWQ and SmoothQuant also change the norms."""
        source = CheckpointSource(self.reader, original)
        for name in source.names:
            values = source.read(name)
            yield name, (values.float() if values.is_floating_point() else values).numpy()

    def dequantized(self, dtype: str) -> Path:
        def write(folder: Path) -> None:
            held = self.held_weights(self.folder, dtype)
            weights.write_checkpoint(folder, weights.skeleton(self.folder), held, dtype, beside=self.folder)

        return conversion.derived(self, f"dequantized-{dtype}", write)

    def compare_tensors(self, original: Artifact) -> Iterator[tuple[str, bool]]:
        return iter(())

    def stored_weights(self, model: Any) -> StoredWeights:
        stored = Parameters(model, self.reader)
        stored.require_whole()

        def grid(name: str) -> Grid | None:
            return self.reader.grid(stored.sources[name][0])

        return self.reader.as_compared(model, StoredWeights(lambda name: stored.read(name).float(), grid))
