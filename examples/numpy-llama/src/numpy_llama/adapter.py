"""All that inferdiff needs to check this engine. pyproject.toml names the class in an entry point."""

from __future__ import annotations

from pathlib import Path

from inferdiff.adapter import Adapter, Output
from numpy_llama.engine import Array, Llama


class NumpyLlama(Adapter):
    contract = 1

    def __init__(self, folder: Path, device: str, dtype: str) -> None:
        self.model = Llama(folder)

    def generate(self, prompt: list[int], new_tokens: int, end_tokens: list[int]) -> Output:
        return self.generate_batch([prompt], new_tokens, end_tokens)[0]

    def generate_batch(self, prompts: list[list[int]], new_tokens: int, end_tokens: list[int]) -> list[Output]:
        generated = self.model.generate(prompts, new_tokens, end_tokens)
        return [Output(tokens, logits=logits) for tokens, logits in generated]

    def generate_in_chunks(self, prompt: list[int], new_tokens: int, end_tokens: list[int], chunk: int) -> Output:
        [(tokens, logits)] = self.model.generate([prompt], new_tokens, end_tokens, chunk)
        return Output(tokens, logits=logits)

    def logits(self, tokens: list[int]) -> Array:
        return self.model.score(tokens)
