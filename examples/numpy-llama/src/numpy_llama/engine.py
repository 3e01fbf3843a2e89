"""Llama in float32, with a key-value cache and padded batches. It knows nothing of inferdiff."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass
class Cache:
    real: Array
    """For each row and each slot so far, whether it holds a token and not padding."""
    layers: dict[int, tuple[Array, Array]] = field(default_factory=dict)

    @classmethod
    def empty(cls, rows: int) -> Cache:
        return cls(np.zeros((rows, 0), bool))

    def extend(self, layer: int, keys: Array, values: Array) -> tuple[Array, Array]:
        if layer in self.layers:
            old_keys, old_values = self.layers[layer]
            keys = np.concatenate([old_keys, keys], axis=2)
            values = np.concatenate([old_values, values], axis=2)
        self.layers[layer] = keys, values
        return keys, values


class Llama:
    def __init__(self, folder: Path) -> None:
        config = json.loads((folder / "config.json").read_bytes())
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        kind = (config["model_type"], config.get("hidden_act", "silu"), rope.get("rope_type", rope.get("type")))
        if kind not in (("llama", "silu", "default"), ("llama", "silu", None)):
            raise NotImplementedError("numpy-llama runs only Llama with SiLU and unscaled RoPE")
        self.weights = _read_weights(folder)
        self.weights.setdefault("lm_head.weight", self.weights["model.embed_tokens.weight"])
        self.depth: int = config["num_hidden_layers"]
        self.epsilon: float = config["rms_norm_eps"]
        self.head_size: int = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        base = rope.get("rope_theta") or config.get("rope_theta", 10_000.0)
        self.frequencies = base ** (-np.arange(0, self.head_size, 2) / self.head_size)

    def generate(
        self, prompts: list[list[int]], count: int, stop: list[int], chunk: int | None = None
    ) -> list[tuple[list[int], Array]]:
        """Each prompt's greedy tokens, and the logits that they were chosen from."""
        width = max(map(len, prompts))
        ids = np.array([[0] * (width - len(prompt)) + prompt for prompt in prompts])
        real = np.arange(width) >= np.array([[width - len(prompt)] for prompt in prompts])
        cache = Cache.empty(len(prompts))
        size = chunk or width
        for start in range(0, width, size):
            hidden = self.forward(ids[:, start : start + size], real[:, start : start + size], cache)
        steps = [self.head(hidden[:, -1])]
        ended = np.isin(steps[-1].argmax(axis=-1), stop)
        while len(steps) < count and not ended.all():
            hidden = self.forward(steps[-1].argmax(axis=-1)[:, None], np.ones((len(prompts), 1), bool), cache)
            steps.append(self.head(hidden[:, -1]))
            ended |= np.isin(steps[-1].argmax(axis=-1), stop)
        outputs = []
        for logits in np.stack(steps, axis=1):
            tokens = logits.argmax(axis=-1).tolist()
            length = next((index + 1 for index, token in enumerate(tokens) if token in stop), len(tokens))
            outputs.append((tokens[:length], logits[:length]))
        return outputs

    def score(self, tokens: list[int]) -> Array:
        return self.head(self.forward(np.array([tokens]), np.ones((1, len(tokens)), bool), Cache.empty(1))[0])

    def forward(self, ids: Array, real: Array, cache: Cache) -> Array:
        past = cache.real.shape[1]
        cache.real = np.concatenate([cache.real, real], axis=1)
        positions = cache.real.cumsum(axis=1)[:, past:] - 1
        slots = np.arange(cache.real.shape[1])
        visible = (slots <= slots[past:, None]) & cache.real[:, None, :]
        visible |= slots == slots[past:, None]  # padding looks at itself, since a softmax over nothing is NaN
        hidden: Array = self.weights["model.embed_tokens.weight"][ids]
        for layer in range(self.depth):
            name = f"model.layers.{layer}"
            normed = self._norm(hidden, f"{name}.input_layernorm")
            hidden = hidden + self._attention(normed, layer, positions, visible, cache)
            normed = self._norm(hidden, f"{name}.post_attention_layernorm")
            gate = self._linear(normed, f"{name}.mlp.gate_proj")
            up = self._linear(normed, f"{name}.mlp.up_proj")
            hidden = hidden + self._linear(gate * np.exp(-np.logaddexp(0, -gate)) * up, f"{name}.mlp.down_proj")
        return hidden

    def head(self, hidden: Array) -> Array:
        return self._linear(self._norm(hidden, "model.norm"), "lm_head")

    def _attention(self, hidden: Array, layer: int, positions: Array, visible: Array, cache: Cache) -> Array:
        name = f"model.layers.{layer}.self_attn"
        rows, length, _ = hidden.shape
        queries, keys, values = (
            self._linear(hidden, f"{name}.{part}_proj").reshape(rows, length, -1, self.head_size).swapaxes(1, 2)
            for part in "qkv"
        )
        keys, values = cache.extend(layer, self._rotate(keys, positions), values)
        group = queries.shape[1] // keys.shape[1]  # this many heads of queries share one of keys and values
        keys = keys.repeat(group, axis=1)
        values = values.repeat(group, axis=1)
        scores = self._rotate(queries, positions) @ keys.swapaxes(2, 3) * self.head_size**-0.5
        scores = np.where(visible[:, None], scores, -np.inf)
        shares = np.exp(scores - scores.max(axis=-1, keepdims=True))
        mixed = shares / shares.sum(axis=-1, keepdims=True) @ values
        return self._linear(mixed.swapaxes(1, 2).reshape(rows, length, -1), f"{name}.o_proj")

    def _rotate(self, heads: Array, positions: Array) -> Array:
        angles = positions[:, None, :, None] * self.frequencies
        cos = np.cos(angles).astype(np.float32)
        sin = np.sin(angles).astype(np.float32)
        first, second = np.split(heads, 2, axis=-1)
        return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)

    def _norm(self, hidden: Array, name: str) -> Array:
        size = np.sqrt(np.mean(hidden * hidden, axis=-1, keepdims=True) + self.epsilon)
        normed: Array = hidden / size * self.weights[f"{name}.weight"]
        return normed

    def _linear(self, values: Array, name: str) -> Array:
        product: Array = values @ self.weights[f"{name}.weight"].T + self.weights.get(f"{name}.bias", 0)
        return product


def _read_weights(folder: Path) -> dict[str, Array]:
    files = sorted(folder.glob("model*.safetensors"))
    if not files:
        raise NotImplementedError("numpy-llama reads only safetensors")
    weights = {}
    for file in files:
        for name, tensor in safetensors.deserialize(file.read_bytes()):
            dtype = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}[tensor["dtype"]]
            values: Array = np.frombuffer(tensor["data"], dtype)
            if tensor["dtype"] == "BF16":  # numpy has no such type: it is the upper half of a float32
                values = (values.astype(np.uint32) << 16).view(np.float32)
            weights[name] = values.astype(np.float32, copy=False).reshape(tensor["shape"])
    return weights
