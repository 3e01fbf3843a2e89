"""A quantized checkpoint as an artifact: its weights as transformers holds them, dequantized."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from inferdiff.core.trace import Precision
from inferdiff.models.artifact import Artifact
from inferdiff.models.checkpoint_source import CheckpointSource
from inferdiff.models.files import ModelFiles
from inferdiff.models.parameters import Parameters
from inferdiff.models.quantized.methods import reader_of
from inferdiff.models.safetensor_files import require_shards
from inferdiff.models.stored_weights import Grid, StoredWeights
from inferdiff.models.weight_source import WeightSource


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

    def input_limits(self, original: Path | None) -> dict[str, float]:
        if not self.reader.activations:
            return {}
        stored = CheckpointSource(self.reader, original).parameters.sources
        return {
            name.removesuffix(".weight"): self.reader.input_limit(key) if self.reader.grid(key) else 0.0
            for name, (key, *_) in stored.items()
            if name.endswith(".weight")
        }

    def weights(self, original: Path | None, dtype: str) -> CheckpointSource:
        return CheckpointSource(self.reader, original)

    def compare_tensors(self, original: Artifact) -> Iterator[tuple[str, bool]]:
        return iter(())

    def stored_weights(self, original: WeightSource) -> StoredWeights:
        stored = Parameters(original.model, self.reader)
        stored.require_whole()

        def grid(name: str) -> Grid | None:
            return self.reader.grid(stored.sources[name][0])

        computed = {name for name, _ in original.model.named_parameters()} - stored.sources.keys()
        weights = StoredWeights(lambda name, rows: stored.read(name, rows).float(), grid, left_out=computed)
        return self.reader.as_compared(original, weights)
