"""Generate under a constraint with Outlines, and record what its mask does to each step's scores."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch._dynamo
import transformers

from inferdiff.core.errors import NotRun, first_line
from inferdiff.core.trace import Constraint, Masked, Tokens
from inferdiff.engines.transformers import releases
from inferdiff.engines.transformers.failures import engine_call

_SPARE_COLUMNS = 70
"""More than a word of Outlines' bit mask, and no multiple of one."""


class Constrainer:
    """``compiles`` lets Outlines compile its masking kernel, which takes half a minute on a CPU."""

    def __init__(self, model: Any, folder: Path, *, compiles: bool) -> None:
        try:
            import outlines
        except ImportError as error:
            raise NotRun(f"Outlines is missing ({first_line(error)}): pip install outlines") from error
        if importlib.util.find_spec("outlines.backends") is None:
            raise NotRun("inferdiff drives Outlines 1.2 and later")
        self._outlines = outlines
        self._model = model
        self._folder = folder
        self._compiles = compiles

    def generate(
        self, prompts: Sequence[str], constraint: Constraint | None, new_tokens: int, *, no_pad: bool, spare: bool
    ) -> list[Masked]:
        """``no_pad`` takes the tokenizer's pad token away, and ``spare`` gives the model more tokens than it has."""
        wrapped = self._wrapped(no_pad)
        tokenizer = wrapped.hf_tokenizer
        rows: list[list[int]] = []
        steps: list[tuple[Any, Any]] = []

        def keep(sequences: Any) -> Any:
            rows.extend(sequences.reshape(len(prompts), -1).tolist())
            return type(wrapped)._decode_generation(wrapped, sequences)

        wrapped._decode_generation = keep
        with self._running(f"Generating under {constraint}"):
            generator = self._outlines.Generator(wrapped, self._output_type(constraint))
            if processor := generator.logits_processor:
                processor.process_logits = self._watched(processor.process_logits, steps, spare)
            options = {"max_new_tokens": new_tokens, "do_sample": False, "eos_token_id": tokenizer.eos_token_id}
            texts = (
                generator.batch(list(prompts), **options) if len(prompts) > 1 else [generator(prompts[0], **options)]
            )
        outputs = []
        for row, (text, tokens) in enumerate(zip(texts, rows, strict=True)):
            ended = tokenizer.eos_token_id in tokens
            tokens = tokens[: tokens.index(tokenizer.eos_token_id)] if ended else tokens
            moved = max((float(change[row]) for change, _ in steps[: len(tokens) + 1]), default=0.0)
            unknown = any(bool(beyond[row]) for _, beyond in steps[: len(tokens) + 1])
            outputs.append(Masked(text, tuple(tokens), ended, len(steps), moved, unknown))
        return outputs

    def first_banned(self, constraint: Constraint, outputs: Sequence[Tokens]) -> list[int | None]:
        """For each output, the first position that the mask forbids. The position after the last is the end token."""
        wrapped = self._wrapped(False)
        size = len(wrapped.hf_tokenizer)
        end = wrapped.hf_tokenizer.eos_token_id

        def first_in(output: Tokens, processor: Any) -> int | None:
            processor.reset()
            fed = torch.tensor([[end, *output]], device=self._model.device)
            for position, token in enumerate((*output, end)):
                masked = processor(fed[:, : position + 1], fed.new_zeros((1, size), dtype=self._model.dtype))
                if masked[0, token].isinf():
                    return position
            return None

        with self._running(f"Masking under {constraint}"):
            processor = self._outlines.Generator(wrapped, self._output_type(constraint)).logits_processor
            return [first_in(output, processor) for output in outputs]

    def _watched(self, mask: Any, steps: list[tuple[Any, Any]], spare: bool) -> Any:
        """Wrap the mask, so that each step adds how far allowed scores moved, and whether unknown ids are allowed."""
        known = len(self._tokenizer(False))

        def watched(tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            # transformers widens the logits before any processor; other callers of Outlines do not.
            before = scores.to(self._model.dtype)
            if spare:
                before = torch.cat([before, before.amax(-1, keepdim=True).expand(-1, _SPARE_COLUMNS)], dim=-1)
            after = mask(tokens, before.clone())
            allowed = after > -torch.inf
            change = torch.where(allowed | after.isnan(), after.float() - before.float(), 0).abs().nan_to_num(torch.inf)
            steps.append((change.amax(-1), allowed[:, known:].any(-1)))
            kept: torch.Tensor = after[:, : scores.shape[-1]].to(scores.dtype)
            return kept

        return watched

    def _wrapped(self, no_pad: bool) -> Any:
        tokenizer = self._tokenizer(no_pad)
        if no_pad:  # Outlines sets one on the caller's tokenizer
            tokenizer.pad_token = None
        return self._outlines.models.Transformers(self._model, tokenizer)

    def _tokenizer(self, no_pad: bool) -> Any:
        return _load_tokenizer(self._folder, no_pad)

    def _output_type(self, constraint: Constraint | None) -> Any:
        if constraint is None:
            return None
        types = self._outlines.types
        if constraint.kind == "choice":
            return types.Choice(list(constraint.value))
        if constraint.kind == "regex":
            return types.Regex(constraint.value)
        return types.JsonSchema(json.dumps(constraint.value), whitespace_pattern="")

    def _running(self, call: str) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        stack.enter_context(engine_call(call))
        # Outlines sets this for the whole process, where it would hide the errors of all that others compile.
        stack.enter_context(torch._dynamo.config.patch(suppress_errors=torch._dynamo.config.suppress_errors))
        if not self._compiles:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(mock.patch.object(torch, "compile", _compile_when_wanted))
        return stack


def _compile_when_wanted(function: Any = None, **options: Any) -> Any:
    """Stands in for ``torch.compile``, which spends over a second on imports even for a function that runs eagerly."""
    if function is None:
        return functools.partial(_compile_when_wanted, **options)
    compiled = functools.cache(lambda: torch.compile(function, **options))
    return lambda *args, **kwargs: (function if torch.compile is _compile_when_wanted else compiled())(*args, **kwargs)


@functools.lru_cache(maxsize=2)
def _load_tokenizer(folder: Path, no_pad: bool) -> Any:
    """A tokenizer for each value of ``no_pad``, so that taking the pad token away changes no other."""
    file = folder / "tokenizer_config.json"
    named = json.loads(file.read_bytes()).get("tokenizer_class") if file.exists() else None
    generic = named in ("TokenizersBackend", "PreTrainedTokenizerFast")
    try:
        return (transformers.PreTrainedTokenizerFast if generic else transformers.AutoTokenizer).from_pretrained(folder)
    except Exception as error:
        releases.excuse_tokenizer(error)
        raise
