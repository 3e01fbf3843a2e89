"""A GGUF file as an artifact: its weights as transformers holds them, dequantized."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import torch
import transformers

from inferdiff.core.errors import NotRun, first_line
from inferdiff.core.trace import Floats
from inferdiff.models import conversion
from inferdiff.models.artifact import Artifact, Grid, StoredWeights, Weights, same_values
from inferdiff.models.chat_spec import ChatSpec
from inferdiff.models.facts import Mismatches
from inferdiff.models.gguf import mending
from inferdiff.models.gguf.file import FLOAT_TYPES, GgufFile
from inferdiff.models.gguf.layout import ARCHITECTURES, Layout, Placement, settings_of
from inferdiff.models.weights import parameters_of, rounded

_NEEDS_ORIGINAL = "it has no reference for this file: run `inferdiff compare ORIGINAL FILE`"


class Gguf(GgufFile, Artifact):
    has_tokenizer = True

    @property
    def size(self) -> int:
        return sum(int(tensor.n_bytes) for tensor in self.tensors.values())

    @property
    def _types(self) -> dict[str, str]:
        return {name: tensor.tensor_type.name for name, tensor in self.tensors.items()}

    def remedy(self, wrong: Mismatches) -> tuple[list[str], str]:
        return mending.remedy(self, wrong)

    def chat_spec(self) -> ChatSpec | None:
        """As transformers reads its tokenizer, which may split text otherwise than llama.cpp does."""
        if self.stand_in:
            return None
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(self.path.parent, gguf_file=self.path.name)
        except Exception:
            return None
        ends = [self.metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom")]
        return ChatSpec(tokenizer, {"eos_token_id": ends})

    def held_weights(self, original: Path, dtype: str) -> Weights:
        """A 16-bit tensor is the original's, rounded. A quantized one can only be read from the file."""
        config, types = transformers.AutoConfig.from_pretrained(original, trust_remote_code=False), self._types
        if set(types.values()) <= FLOAT_TYPES.keys():
            for name, tensor in parameters_of(original) if self.dtype != "float32" else ():
                if tensor.ndim > 1:
                    yield name, rounded(tensor, self.dtype)
            return
        for name, place, shape in placed(config, self, "it cannot read the quantized weights of this file"):
            if types[place.name] != "F32":
                yield name, values_of(self, place, shape)

    def dequantized(self) -> Path:
        write = functools.partial(write_checkpoint, self)
        return conversion.cached(self.path.name, "dequantized", "gguf", [self.path], write)

    def compare_tensors(self, original: Artifact) -> Iterator[tuple[str, bool]]:
        config, types = transformers.AutoConfig.from_pretrained(original.path, trust_remote_code=False), self._types
        parameters = dict(parameters_of(original.path))
        compared = FLOAT_TYPES.keys() if set(types.values()) <= FLOAT_TYPES.keys() else {"F32"}
        for name, place, shape in placed(config, self, "it cannot compare the tensors"):
            if name in parameters and types[place.name] in compared:
                stored, dtype = values_of(self, place, shape), FLOAT_TYPES[types[place.name]]
                yield place.name, same_values(stored, parameters[name].float().numpy(), dtype)

    def stored_weights(self, model: Any) -> StoredWeights:
        found = placed(model.config, self, "it cannot read this file's weights")
        places = {name: (place, shape) for name, place, shape in found}

        def label(name: str) -> str:
            return places[name][0].name

        def grid(name: str) -> Grid | None:
            kind = self.tensors[label(name)].tensor_type
            if gguf.GGML_QUANT_SIZES[kind][0] == 1:
                return None
            if not (bits := re.match(r"I?Q(\d)", kind.name)):
                raise NotRun(f"inferdiff does not know what {kind.name} should cost")
            return Grid(int(bits[1]), 32, symmetric=True)

        return StoredWeights(lambda name: torch.from_numpy(values_of(self, *places[name])), grid, label)


def open_gguf(path: Path) -> Gguf:
    """Remembers the files that it has read, until they change."""
    state = path.stat()
    return _opened(path, (state.st_ino, state.st_size, state.st_mtime_ns))


@functools.lru_cache(maxsize=4)
def _opened(path: Path, state: object) -> Gguf:
    return Gguf(path)


def write_checkpoint(file: GgufFile, folder: Path) -> None:
    config = _config(file)
    places = list(placed(config, file, _NEEDS_ORIGINAL))
    if unread := sorted(file.tensors.keys() - {place.name for _, place, _ in places} - {"rope_freqs.weight"}):
        raise NotRun(f"inferdiff does not know the tensor {unread[0]}, so {_NEEDS_ORIGINAL}")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    tensors = {name: torch.from_numpy(values_of(file, place, shape)) for name, place, shape in places}
    model.load_state_dict(tensors, assign=True)
    model.save_pretrained(folder)


def placed(config: Any, file: GgufFile, otherwise: str) -> Iterator[tuple[str, Placement, tuple[int, ...]]]:
    """Each parameter's name, place and shape. An output layer that the file lacks is its embedding."""
    layout = Layout(config, otherwise)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        place = layout.place(name)
        if place.name == "output.weight" and place.name not in file.tensors:
            place = Placement("token_embd.weight")
        if place.name not in file.tensors:
            raise NotRun(f"{file.path.name} has no tensor {place.name}")
        yield name, place, tuple(parameter.shape)


def values_of(file: GgufFile, place: Placement, shape: tuple[int, ...]) -> Floats:
    values = file.values(place.name)
    if values.shape != (shape[::-1] if place.transposed else shape):
        raise NotRun(f"{place.name} has the shape {values.shape}, where the model needs {shape}")
    return place.from_file(values)


def _config(file: GgufFile) -> Any:
    if file.architecture not in ARCHITECTURES.values():
        raise NotRun(f"inferdiff does not know the GGUF layout of {file.architecture}, so {_NEEDS_ORIGINAL}")
    fields = {field: value for key, field in settings_of(file.architecture).items() if (value := file.setting(key))}
    try:
        fields |= {"vocab_size": int(file.tensors["token_embd.weight"].shape[1]), "tie_word_embeddings": False}
        if file.architecture != "gpt2":
            fields.setdefault("num_key_value_heads", fields["num_attention_heads"])
            fields.setdefault("head_dim", fields["hidden_size"] // fields["num_attention_heads"])
            fields["rope_parameters"] = _rope(file, fields["head_dim"], fields["max_position_embeddings"])
        return transformers.AutoConfig.for_model(file.architecture, bos_token_id=None, eos_token_id=None, **fields)
    except (KeyError, ValueError) as error:
        raise NotRun(f"{file.path.name} does not describe a whole model ({first_line(error)})") from error


def _rope(file: GgufFile, head: int, context: int) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": file.setting("rope.freq_base", 1e4)}
    kind = file.setting("rope.scaling.type", "linear")
    factor = file.setting("rope.scaling.factor", file.setting("rope.scale_linear", 1.0)) or 1.0
    by_frequency = "rope_freqs.weight" in file.tensors
    if (
        kind not in ("none", "linear")
        or file.setting("rope.dimension_count", head) != head
        or (by_frequency and factor != 1)
    ):
        raise NotRun(f"inferdiff does not know this kind of RoPE, so {_NEEDS_ORIGINAL}")
    if by_frequency:  # long RoPE with one table for all lengths divides each frequency by its own factor
        table = file.values("rope_freqs.weight").tolist()
        rope |= {"rope_type": "longrope", "short_factor": table, "long_factor": table, "factor": 1.0}
        return rope | {"attention_factor": 1.0, "original_max_position_embeddings": context}
    return rope | {"rope_type": "linear", "factor": factor} if kind == "linear" and factor != 1 else rope
