"""A GGUF file: its metadata and tensors."""

from __future__ import annotations

import re
import struct
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from inferdiff.core.errors import UsageError, first_line
from inferdiff.core.trace import Floats
from inferdiff.models import facts, rope
from inferdiff.models.facts import Fact, Facts
from inferdiff.models.gguf.tensor import StoredTensor

FLOAT_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_FILE_TYPES: dict[Any, str] = {kind.value: kind.name.partition("_")[2] for kind in gguf.LlamaFileType}
_LONGEST_ARRAY = 1024
"""An array that is longer describes the vocabulary, and not the layers."""
_PARTS_OF_A_SKIPPED_ARRAY = 4
"""The length of its key, the key, the type and the count."""
STAND_IN = "inferdiff.stand_in_vocabulary"
"""The key by which a file that inferdiff wrote says that its vocabulary is not the model's."""
_ROPE_TABLES = {facts.ROPE_FACTORS: "rope_factors_short.weight", facts.ROPE_LONG_FACTORS: "rope_factors_long.weight"}


class SkippingReader(gguf.GGUFReader):
    """Skips over long arrays. The library makes several numpy views for each token: seconds for one vocabulary."""

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        data = self.data.data
        kind, count = struct.unpack_from("<IQ", data, orig_offs)
        end = orig_offs + 12
        if kind == gguf.GGUFValueType.STRING:
            for _ in range(count):
                end += 8 + struct.unpack_from("<Q", data, end)[0]
        else:
            end += count * np.dtype(self.gguf_scalar_to_np[kind]).itemsize
        if end > len(data):
            raise IndexError("an array runs past the end of the file")
        is_short = kind != gguf.GGUFValueType.STRING and count <= _LONGEST_ARRAY
        numbers = [np.frombuffer(data, self.gguf_scalar_to_np[kind], count, orig_offs + 12)] if is_short else []
        return end - orig_offs, [*numbers, np.array([count])], [0], [gguf.GGUFValueType.ARRAY]


class GgufFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.metadata: dict[str, Any] = {}
        """All values but the arrays, whose sizes are in ``lengths``."""
        self.lengths: dict[str, int] = {}
        self.arrays: dict[str, list[Any]] = {}
        """The short arrays of numbers, such as a value for each layer."""
        self.tensors = _with_their_scales(self._tensors_of_all_parts())
        self.architecture = str(self.metadata.get("general.architecture", ""))
        if not self.architecture:
            raise UsageError(f"{path} is a GGUF file, but names no architecture, so it holds no model.")
        self.parameters = sum(tensor.n_elements for tensor in self.tensors.values())

    @property
    def size(self) -> int:
        """The bytes of its weights, in all of its parts."""
        return sum(tensor.n_bytes for tensor in self.tensors.values())

    @property
    def is_quantized(self) -> bool:
        return any(tensor.is_quantized for tensor in self.tensors.values())

    @property
    def activations(self) -> str:
        """The coarsest format that ggml rounds to before it multiplies by one of these matrices."""
        only_looked_up = {"position_embd.weight"}
        if "output.weight" in self.tensors:
            only_looked_up.add("token_embd.weight")
        types = {tensor.tensor_type for name, tensor in self.tensors.items() if name not in only_looked_up}
        block = max((gguf.GGML_QUANT_SIZES[kind][0] for kind in types), default=1)
        if block > 1:
            return "int8/256" if block == 256 else "int8"
        if gguf.GGMLQuantizationType.BF16 in types:
            return "bfloat16"
        return "float16" if gguf.GGMLQuantizationType.F16 in types else "float32"

    @property
    def dtype(self) -> str:
        """The file's type as its maker named it, or else the type of most weights in the layers."""
        stated = _FILE_TYPES.get(self.metadata.get("general.file_type"), "")
        is_quantized = not self._weights_by_type.keys() <= FLOAT_TYPES.keys() and stated not in ("", *FLOAT_TYPES)
        return stated.lower() if is_quantized else self.commonest_type

    @property
    def commonest_type(self) -> str:
        counts = self._weights_by_type
        commonest = max(counts, key=counts.__getitem__, default="F32")
        return FLOAT_TYPES.get(commonest, commonest.lower())

    @property
    def _weights_by_type(self) -> Counter[str]:
        """How many weights of the layers have each of the file's types."""
        counts: Counter[str] = Counter()
        for name, tensor in self.tensors.items():
            counts[tensor.tensor_type.name] += tensor.n_elements if name.startswith("blk.") else 0
        return counts

    @property
    def layers(self) -> int:
        """The number of layers, without those that only predict further tokens, which the converter counts in."""
        return int(self.setting("block_count", 0) - self.setting("nextn_predict_layers", 0))

    @property
    def stand_in(self) -> str | None:
        """Why inferdiff wrote this file without the model's real vocabulary, if it did."""
        return self.metadata.get(STAND_IN)

    def setting(self, key: str, default: Any = None) -> Any:
        return self.metadata.get(f"{self.architecture}.{key}", default)

    def values(self, name: str) -> Floats:
        return self.tensors[name].values()

    def facts(self) -> Facts:
        """The file's facts. Of a vocabulary without weights, only the special tokens count."""
        ids = {facts.BOS: "tokenizer.ggml.bos_token_id", facts.EOS: "tokenizer.ggml.eos_token_id"}
        special = {name: Fact(self.metadata[key], key) for name, key in ids.items() if key in self.metadata}
        return self._facts_of_the_weights() | special if self.tensors else special

    def _facts_of_the_weights(self) -> Facts:
        rms = "attention.layer_norm_rms_epsilon"
        keys = {
            facts.LAYERS: "block_count",
            facts.HIDDEN: "embedding_length",
            facts.HEADS: "attention.head_count",
            facts.KV_HEADS: "attention.head_count_kv",
            facts.CONTEXT: "context_length",
            facts.EPSILON: rms if self.setting(rms) else "attention.layer_norm_epsilon",
            facts.WINDOW: "attention.sliding_window",
        }
        known = {name: Fact(self.setting(key), f"{self.architecture}.{key}") for name, key in keys.items()}
        known = {name: fact for name, fact in known.items() if fact.value}
        if self.setting("nextn_predict_layers"):
            known[facts.LAYERS] = Fact(self.layers, f"{self.architecture}.block_count less nextn_predict_layers")
        if self.setting("attention.key_length_mla"):
            # Latent attention is stored as one head, whatever the original has.
            known.pop(facts.KV_HEADS, None)
        if self.architecture == "llama":  # some other architectures have their window built into llama.cpp
            known[facts.WINDOW] = Fact(None, "llama.cpp runs the llama architecture without one")
        known[facts.KIND] = facts.kind(any(name.startswith("dec.") for name in self.tensors), "the tensors")
        base = self.setting("rope.freq_base")
        known[facts.ROPE_BASE] = Fact(float(base or 1e4), f"{self.architecture}.rope.freq_base", bool(base))
        known |= self._scaling_facts()
        if "token_embd.weight" in self.tensors:
            known[facts.VOCABULARY] = Fact(self.tensors["token_embd.weight"].shape[0], "token_embd.weight")
        return known

    def _scaling_facts(self) -> Facts:
        """The facts of RoPE scaling. llama.cpp divides each frequency by its entry in a table, then by the factor."""
        prefix = f"{self.architecture}.rope.scaling"

        def stated(key: str, default: Any) -> Fact:
            value = self.metadata.get(f"{prefix}.{key}")
            return Fact(value or default, f"{prefix}.{key}", bool(value))

        kind = self.setting("rope.scaling.type", "linear")
        factor = None
        if kind != "none":
            factor = self.setting("rope.scaling.factor", self.setting("rope.scale_linear")) or None
        scaling = {}
        for name, own_table in _ROPE_TABLES.items():
            tensor = "rope_freqs.weight" if "rope_freqs.weight" in self.tensors else own_table
            if tensor in self.tensors:
                scaling[name] = rope.table(self.values(tensor).ravel() * (factor or 1), tensor)
        if scaling:
            kind = "by frequency"
        scaling[facts.ROPE_SCALING] = Fact(facts.scaling(kind, factor), prefix)
        attention = stated("attn_factor", 1.0)
        if kind in ("yarn", "by frequency"):
            scaling[facts.ROPE_CONTEXT] = stated("original_context_length", self.setting("context_length"))
            scaling[facts.YARN_ATTENTION if kind == "yarn" else facts.ROPE_ATTENTION] = attention
        if kind == "yarn":
            scaling |= {name: stated(f"yarn_{key}", usual) for name, (key, usual) in rope.YARN_BETAS.items()}
            if self.setting("rope.scaling.yarn_attn_factor"):  # what llama.cpp does with it depends on the architecture
                del scaling[facts.YARN_ATTENTION]
        return scaling

    def _tensors_of_all_parts(self) -> dict[str, StoredTensor]:
        """The tensors in all files of the model. It also takes the metadata from the first."""
        first = _read(self.path)
        self._take_metadata(first)
        tensors = _tensors_in(first, self.path)
        count = self.metadata.get("split.count", 1)
        if count <= 1:
            return tensors
        named = re.fullmatch(r"(.*)-00001-of-\d{5}\.gguf", self.path.name)
        if self.metadata.get("split.no") or not named:
            raise UsageError(f"{self.path} is a part of a split model. Name the first: ...-00001-of-{count:05}.gguf")
        for number in range(2, count + 1):
            path = self.path.with_name(f"{named[1]}-{number:05}-of-{count:05}.gguf")
            if not path.exists():
                raise UsageError(f"{path} is missing. It is part {number} of the {count} that hold this model.")
            tensors |= _tensors_in(_read(path), path)
        stated = self.metadata.get("split.tensors.count", len(tensors))
        if len(tensors) != stated:
            raise UsageError(
                f"The {count} parts of {self.path} hold {len(tensors):,} tensors, where the first says {stated:,}. "
                "A part is of another model, or a copy of another part."
            )
        return tensors

    def _take_metadata(self, reader: gguf.GGUFReader) -> None:
        for key, field in reader.fields.items():
            if field.types[0] == gguf.GGUFValueType.ARRAY:
                self.lengths[key] = int(field.parts[-1][0])
                if len(field.parts) > _PARTS_OF_A_SKIPPED_ARRAY:
                    self.arrays[key] = field.parts[-2].tolist()
            elif field.types[0] == gguf.GGUFValueType.STRING:
                self.metadata[key] = field.parts[-1].tobytes().decode(errors="replace")
            else:
                self.metadata[key] = field.contents()


def _tensors_in(reader: gguf.GGUFReader, path: Path) -> dict[str, StoredTensor]:
    """What the header says of each tensor. Nothing of it keeps the file mapped."""
    tensors = {}
    for tensor in reader.tensors:
        shape = tuple(map(int, tensor.shape[::-1]))
        place = path.absolute(), int(tensor.data_offset), int(tensor.n_bytes)
        tensors[tensor.name] = StoredTensor(tensor.name, tensor.tensor_type, shape, *place)
    return tensors


def _with_their_scales(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Each NVFP4 matrix with its second scale. That and the scale of its inputs are tensors, but no weights."""
    for name in [name for name, tensor in tensors.items() if tensor.tensor_type.name == "NVFP4"]:
        owner = name.removesuffix(".weight")
        tensors.pop(f"{owner}.input_scale", None)
        tensors[name] = replace(tensors[name], scale=tensors.pop(f"{owner}.scale", None))
    return tensors


def _read(path: Path) -> gguf.GGUFReader:
    try:
        reader = SkippingReader(path)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, IndexError, KeyError, OverflowError, struct.error) as error:
        if unknown := re.search(r"(\d+)\)? is not a valid GGMLQuantizationType", str(error)):
            raise UsageError(
                f"{path} has tensors of type {unknown[1]}, which this release of the gguf package does not know. "
                "Try `pip install -U gguf`. A fork of llama.cpp may have types of its own."
            ) from error
        raise UsageError(f"{path} is cut off or damaged ({first_line(error)}).") from error
    return reader
