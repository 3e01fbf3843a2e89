"""A CTranslate2 folder: the index of its ``model.bin``, its config and its vocabularies."""

from __future__ import annotations

import math
import struct
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from inferdiff.core.documents import parse
from inferdiff.core.errors import UsageError, first_line
from inferdiff.core.trace import Floats, Precision
from inferdiff.judge.floor import EPSILON
from inferdiff.models import facts, rope
from inferdiff.models.facts import Fact, Facts

DTYPES = ("float32", "int8", "int16", "int32", "float16", "bfloat16")
"""In the order of their ids in the file."""
_SPECS = {"TransformerSpec": True, "TransformerBase": True, "TransformerBig": True, "TransformerDecoderSpec": False}
"""The models that generate text from text, and whether each has an encoder."""
_SCALINGS = {0: "linear", 1: "longrope", 2: "llama3"}


def ids_of(vocabulary: list[str]) -> dict[str, int]:
    """Of equal entries the first counts, as in the engine. Its converter pads T5's vocabulary with repeats."""
    return {word: token for token, word in reversed(list(enumerate(vocabulary)))}


def precision_of(compute_type: str) -> Precision:
    integers, _, floats = compute_type.partition("_") if compute_type.startswith("int") else ("", "", compute_type)
    floats = floats or "float32"
    return Precision(floats, {"int8": "int8/row", "int16": "int16/fixed"}.get(integers, floats), floats)


@dataclass(frozen=True)
class Variable:
    shape: tuple[int, ...]
    dtype: str
    offset: int
    size: int


class Ct2Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.file = path / "model.bin"
        self.variables: dict[str, Variable] = {}
        self._aliases: dict[str, str] = {}
        try:
            with self.file.open("rb") as file:
                spec = self._read_index(file)
        except (struct.error, UnicodeDecodeError, IndexError) as error:
            raise UsageError(f"{self.file} is cut off, or is not a CTranslate2 model.") from error
        except OSError as error:
            raise UsageError(f"Cannot read {self.file}: {error.strerror}.") from error
        if spec not in _SPECS:
            raise UsageError(f"{path} holds a {spec}, which does not generate text from text.")
        self.encoder_decoder = _SPECS[spec]
        self.config: dict[str, Any] = _json(path / "config.json", dict) if (path / "config.json").exists() else {}
        self.target = self._vocabulary("target")
        self.source = self._vocabulary("source")
        self.parameters = sum(math.prod(variable.shape) for variable in self.variables.values())

    def storage(self) -> tuple[str, str | None]:
        """The dtype that most floats are stored in, and that of the matrices if they are integers."""
        sizes: Counter[str] = Counter()
        for name, variable in self.variables.items():
            sizes[variable.dtype] += 0 if not variable.shape or name.endswith("_scale") else variable.size
        floats = max(("float32", "float16", "bfloat16"), key=sizes.__getitem__)
        return floats, next((dtype for dtype in ("int8", "int16") if sizes[dtype]), None)

    def values(self, name: str) -> Floats:
        variable = self.variables[name]
        raw = "<u2" if variable.dtype == "bfloat16" else variable.dtype
        values = np.fromfile(self.file, raw, math.prod(variable.shape), offset=variable.offset).reshape(variable.shape)
        return (values.astype(np.uint32) << 16).view(np.float32) if raw == "<u2" else values.astype(np.float32)

    def with_values(self, changed: dict[str, Floats]) -> bytes:
        """The bytes of ``model.bin`` with some variables replaced, in float32."""
        data, parts, done = memoryview(self.file.read_bytes()), [], 0
        for name in sorted(changed, key=lambda name: self.variables[name].offset):
            variable, new = self.variables[name], changed[name].astype("<f4").tobytes()
            parts += [data[done : variable.offset - 5], memoryview(struct.pack("<BI", 0, len(new)) + new)]
            done = variable.offset + variable.size
        return b"".join([*parts, data[done:]])

    def context(self) -> int | None:
        """Only a table of positions sets a limit."""
        tables = [each.shape[0] for name, each in self.variables.items() if name.endswith("encodings/encodings")]
        return min(tables, default=None)

    def token_id(self, role: str) -> int | None:
        token = self.config.get(f"{role}_token", {"bos": "<s>", "eos": "</s>"}.get(role))
        return self.target.index(token) if token in self.target else None

    def facts(self) -> Facts:
        layers = {name.split("/")[1] for name in self.variables if name.startswith("decoder/layer_")}
        count = sum(layer.removeprefix("layer_").isdecimal() for layer in layers)
        name = "decoder/embeddings/weight"
        found = {
            facts.KIND: facts.kind(self.encoder_decoder, "model.bin"),
            facts.LAYERS: Fact(count, "model.bin"),
            facts.EOS: Fact(self.token_id("eos"), "config.json: eos_token"),
            facts.END_TOKENS: Fact(frozenset({self.token_id("eos")} - {None}), "config.json: eos_token"),
        }
        if embeddings := self.variables.get(self._aliases.get(name, name)):
            found[facts.VOCABULARY] = Fact(embeddings.shape[0], name)
            if "decoder/project_in/weight" not in self.variables:
                found[facts.HIDDEN] = Fact(embeddings.shape[1], name)
        if heads := self._scalar("decoder/num_heads"):
            found[facts.HEADS] = Fact(int(heads), "decoder/num_heads")
        epsilon, centred = self.config.get("layer_norm_epsilon"), any(n.endswith("/beta") for n in self.variables)
        default = 1e-5 if centred else 1e-6
        found[facts.EPSILON] = Fact(float(epsilon or default), "config.json: layer_norm_epsilon", epsilon is not None)
        attention = [f"decoder/layer_{layer}/self_attention" for layer in range(count)]
        windows = [self._scalar(f"{scope}/sliding_window") for scope in ("decoder", *attention)]
        found[facts.WINDOW] = Fact(int(max(each or 0 for each in windows)) or None, "sliding_window")
        if bases := [self._scalar(f"{s}/rotary_base") or 1e4 for s in attention if self._has(f"{s}/rotary_dim")]:
            distinct = sorted(set(bases))
            found[facts.ROPE_BASE] = Fact(distinct[0] if len(distinct) == 1 else str(distinct), "rotary_base")
            scaled = next((scope for scope in attention if self._has(f"{scope}/rotary_scaling_type")), attention[0])
            found |= self._scaling_facts(scaled, found)
        if context := self.context():
            found[facts.CONTEXT] = Fact(context, "position_encodings")
        return found

    def _scaling_facts(self, scope: str, known: Facts) -> Facts:
        def stated(name: str, default: float) -> float:
            return default if (value := self._scalar(f"{scope}/{name}")) is None else value

        kind, factor = _SCALINGS.get(int(stated("rotary_scaling_type", -1))), stated("rotary_scaling_factor", 1)
        found = {facts.ROPE_SCALING: Fact(facts.scaling(kind, factor), "rotary_scaling_type")}
        trained = stated("original_max_position_embeddings", 0)
        if kind == "llama3" and {facts.HIDDEN, facts.HEADS} <= known.keys():
            size = stated("rotary_dim", 0) or stated("head_dim", known[facts.HIDDEN].value // known[facts.HEADS].value)
            low, high = stated("rotary_low_freq_factor", 1), stated("rotary_high_freq_factor", 4)
            factors = rope.llama3_factors(stated("rotary_base", 1e4), int(size), factor, low, high, trained)
            fields = "rotary_scaling_factor, rotary_low_freq_factor, rotary_high_freq_factor, "
            found[facts.ROPE_FACTORS] = rope.table(factors, fields + "original_max_position_embeddings")
        elif kind == "longrope":
            found[facts.ROPE_CONTEXT] = Fact(int(trained), "original_max_position_embeddings")
            for name, length in ((facts.ROPE_FACTORS, "short"), (facts.ROPE_LONG_FACTORS, "long")):
                field = f"rotary_scaling_{length}_factor"
                if (stored := self._aliases.get(f"{scope}/{field}", f"{scope}/{field}")) in self.variables:
                    found[name] = rope.table(self.values(stored), field, EPSILON[self.variables[stored].dtype])
        return found

    def _has(self, name: str) -> bool:
        return name in self.variables or name in self._aliases

    def _scalar(self, name: str) -> float | None:
        return float(self.values(self._aliases.get(name, name)).item()) if self._has(name) else None

    def _read_index(self, file: BinaryIO) -> str:
        def numbers(layout: str) -> tuple[int, ...]:
            return struct.unpack(f"<{layout}", file.read(struct.calcsize(f"<{layout}")))

        def string() -> str:
            return bytes(numbers(f"{numbers('H')[0]}B"))[:-1].decode()

        if not 4 <= numbers("I")[0] < 100:
            raise UsageError(f"{self.file} is not a CTranslate2 model, or is one from before CTranslate2 1.11.")
        spec = string()
        for _ in range(numbers("II")[1]):
            name, shape = string(), numbers(f"{numbers('B')[0]}I")
            dtype, size = numbers("BI")
            self.variables[name] = Variable(shape, DTYPES[dtype], file.tell(), size)
            file.seek(size, 1)
        self._aliases = dict((string(), string()) for _ in range(numbers("I")[0]))  # noqa: C402 (read in this order)
        return spec

    def _vocabulary(self, side: str) -> list[str]:
        for stem in ("shared_vocabulary", f"{side}_vocabulary") if self.encoder_decoder else ("vocabulary",):
            if (path := self.path / f"{stem}.json").is_file():
                return list(_json(path, list))
            if (path := self.path / f"{stem}.txt").is_file():
                text = path.read_bytes().decode(errors="replace")
                ending = "\r\n" if text.count("\r\n") == text.count("\n") else "\n"  # a token may end in a CR
                return text.removesuffix(ending).split(ending)
        raise UsageError(f"{self.path} has no {side} vocabulary: {stem}.json is missing.")


def _json(path: Path, kind: type) -> Any:
    try:
        value = parse(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read {path} ({first_line(error)}).") from error
    if not isinstance(value, kind):
        raise UsageError(f"{path} is not a file of a CTranslate2 model.")
    return value
