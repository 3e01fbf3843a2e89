"""The adapter for exllama: ``ExLlamaGenerator`` on a 4-bit GPTQ Llama."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from inferdiff.core.errors import NotRun
from inferdiff.core.failures import engine_call
from inferdiff.core.interfaces import EngineInfo, forced_pass
from inferdiff.core.trace import Beam, Decoding, Floats, Greedy, Precision, Trace
from inferdiff.engines.exllama import source
from inferdiff.engines.sessions import NEW_TOKENS, HasSessions, Session
from inferdiff.models.packed.layout import Packed, quantization_of

_REPLACED = "plain torch replaced exllama's CUDA kernels, so only its Python code ran"


class _Ids:
    """Stands in for exllama's tokenizer, so that it gets the ids of a check. With no BOS it suppresses no token."""

    def __init__(self) -> None:
        self.bos_token_id: list[int] = []
        self.eos_token_id = -1

    def encode(self, prompt: Sequence[int], **_: Any) -> tuple[torch.Tensor, None]:
        return torch.tensor([prompt]), None

    def decode(self, ids: torch.Tensor) -> list[int]:
        return ids.tolist()


class ExllamaEngine(HasSessions):
    def __init__(self, folder: Path, device: str, dtype: str) -> None:
        packed = Packed(str(folder), folder, quantization_of(folder) or {})
        is_its_format = packed.method == "gptq" and packed.bits == 4 and not packed.true_zeros
        if not is_its_format or "lm_head.weight" not in packed.files:
            raise NotRun("exllama runs only 4-bit GPTQ in its first format, with an output layer of its own")
        self._models, self._generators = source.modules(device)
        place = "cuda:0" if device == "cuda" else device
        try:
            config = self._models.ExLlamaConfig(str(folder / "config.json"))
            config.model_path = sorted(map(str, set(packed.files.values())))
            config.device_map.layers = [place] * config.num_hidden_layers
            config.device_map.lm_head = config.device_map.norm = place
            if device == "cpu":
                config.fused_attn = False
                config.fused_mlp_thd = 0
            self.model = self._models.ExLlama(config)
        except (KeyError, ValueError) as error:
            raise NotRun(f"exllama does not read this as a Llama: {error}") from error
        plain = Precision.plain(dtype)
        self.precision = plain if device == "cpu" else replace(plain, accumulation="float16")
        self.path = _REPLACED if device == "cpu" else "exllama's kernels"
        self.info = EngineInfo(
            version=source.__version__,
            vocabulary=config.vocab_size,
            context=config.max_seq_len,
            encoder_decoder=False,
            end_tokens=(),
            caveat=f"On a CPU, {_REPLACED}." if device == "cpu" else None,
            settings={"beams": (1, 3), "beam_length": (1, 3), "in_beam_search": (False, True)},
            calls=("generate", "search", "abandon", "fail", "reset"),
        )

    def new_session(self) -> _Session:
        return _Session(
            self, self._generators.ExLlamaGenerator(self.model, _Ids(), self._models.ExLlamaCache(self.model))
        )

    def generate(self, prompts: Sequence[Sequence[int]], settings: Greedy) -> list[Trace]:
        [prompt] = prompts
        session = self.new_session()
        with mock.patch.object(self.model.config, "max_input_len", settings.chunk or self.model.config.max_input_len):
            return [session.decode(prompt, settings, session.generator.gen_begin)]

    def reuse(self, shared: Sequence[int], endings: Sequence[Sequence[int]], settings: Greedy) -> list[Trace]:
        session = self.new_session()
        reused = []

        def begin(ids: torch.Tensor) -> None:
            reused.append(session.generator.gen_begin_reuse(ids))

        traces = [session.decode((*shared, *ending), settings, begin) for ending in endings]
        if not reused[-1]:
            raise NotRun("the engine fed the shared start again instead of reusing its cache")
        return traces

    def prefill(self, tokens: Sequence[int], scored: int, attention: str | None) -> Trace:
        prompt, targets, settings = forced_pass(tokens, scored, attention, encoder_decoder=False)
        with engine_call(f"One pass over {len(tokens)} tokens"):
            logits = self.model.forward(
                torch.tensor([tokens]), self._models.ExLlamaCache(self.model), last_id_only=False
            )
        return Trace(
            prompt, targets, settings, self.precision, logits=logits[0, -len(targets) :].numpy(), path=self.path
        )


class _Session(Session):
    def __init__(self, engine: ExllamaEngine, generator: Any) -> None:
        self._engine = engine
        self.generator = generator
        self._make_greedy()

    def decode(self, prompt: Sequence[int], settings: Greedy, begin: Any) -> Trace:
        tokens: list[int] = []
        with self._recording(settings, prompt) as rows:
            begin(torch.tensor([[*prompt, *settings.prefix]]))
            while len(tokens) < settings.new_tokens and not set(tokens[-1:]) & set(settings.end_tokens):
                tokens.append(int(self.generator.gen_single_token()))
        return self._trace(prompt, tokens, settings, rows)

    def generate(self, prompt: Sequence[int]) -> list[Trace]:
        with self._recording(Greedy(NEW_TOKENS), prompt, "generate_simple") as rows:
            whole = self.generator.generate_simple(prompt, NEW_TOKENS)
        return [self._trace(prompt, whole[len(prompt) :], Greedy(NEW_TOKENS), rows)]

    def search(self, prompt: Sequence[int], width: int) -> list[Trace]:
        """The width is the ``beams`` setting. Its search samples, so it gets a seed, and gives no scores."""
        tokens = self._searching(prompt, NEW_TOKENS)
        with engine_call("end_beam_search"):
            self.generator.end_beam_search()
        return [self._trace(prompt, tokens, Beam(NEW_TOKENS, width=self.generator.settings.beams), [])]

    def abandon(self, prompt: Sequence[int]) -> None:
        self._searching(prompt, 2)

    def fail(self, prompt: Sequence[int]) -> None:
        with (
            contextlib.suppress(IndexError),
            engine_call("generate_simple", is_ours=lambda error: isinstance(error, IndexError)),
        ):
            self.generator.generate_simple([*prompt, self._engine.info.vocabulary], NEW_TOKENS)

    def set(self, name: str, value: Any) -> None:
        setattr(self.generator if name == "in_beam_search" else self.generator.settings, name, value)

    def reset(self) -> None:
        self.generator.reset()
        self._make_greedy()

    def _make_greedy(self) -> None:
        vars(self.generator.settings).update(top_k=1, top_p=0.0, temperature=1.0, token_repetition_penalty_max=1.0)

    def _searching(self, prompt: Sequence[int], steps: int) -> list[int]:
        torch.manual_seed(0)
        generator = self.generator
        with mock.patch.object(generator.settings, "top_k", generator.settings.beams), engine_call("beam_search"):
            generator.gen_begin(torch.tensor([prompt]))
            generator.begin_beam_search()
            return [int(generator.beam_search()) for _ in range(steps)]

    @contextlib.contextmanager
    def _recording(self, settings: Decoding, prompt: Sequence[int], call: str = "") -> Iterator[list[Floats]]:
        rows: list[Floats] = []
        forward = self._engine.model.forward

        def recorded(*arguments: Any, **options: Any) -> Any:
            logits = forward(*arguments, **options)
            if logits is not None:
                rows.append(logits[0, -1].numpy().copy())
            return logits

        with (
            mock.patch.object(self._engine.model, "forward", recorded),
            engine_call(f"{call or settings} on {len(prompt)} tokens"),
        ):
            yield rows

    def _trace(self, prompt: Sequence[int], tokens: Sequence[int], settings: Decoding, rows: list[Floats]) -> Trace:
        logits = np.stack(rows) if rows else None
        return Trace(tuple(prompt), tuple(tokens), settings, self._engine.precision, logits, path=self._engine.path)
