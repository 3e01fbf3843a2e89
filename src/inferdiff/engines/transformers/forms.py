"""Other ways than a padded batch of ids in which transformers takes its input."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import transformers

from inferdiff.core.errors import Crash, NotApplicable, NotRun
from inferdiff.core.interfaces import forced_pass
from inferdiff.core.trace import Greedy, Precision, Trace
from inferdiff.engines.transformers import calls, releases
from inferdiff.engines.transformers.failures import engine_call
from inferdiff.engines.transformers.loading import twin

Prompts = Sequence[Sequence[int]]
_PAGE = 16


def from_embeddings(model: Any, prompts: Prompts, settings: Greedy, precision: Precision) -> list[Trace]:
    methods = (model.forward, model.prepare_inputs_for_generation)
    if model.config.is_encoder_decoder:
        raise NotApplicable("the prompt goes to an encoder, which reads it once")
    if not all("inputs_embeds" in inspect.signature(method).parameters for method in methods):
        raise NotApplicable("the model takes no embeddings")
    inputs, _ = calls.inputs(model, prompts, (), model.generation_config.pad_token_id)
    given = {
        "inputs_embeds": model.get_input_embeddings()(inputs["input_ids"]),
        "attention_mask": inputs["attention_mask"],
    }
    with engine_call("One pass over ids"):
        plain = model(**inputs, use_cache=False).logits
    if not _same(plain, lambda: model(**given, use_cache=False).logits):
        raise NotRun("the model does more to its ids than its embedding layer does, so that layer's output will not do")
    with engine_call(f"Generation from the embeddings of prompts of {[len(prompt) for prompt in prompts]} tokens"):
        output = model.generate(**given, **calls.arguments(model, settings))
    logits = torch.stack(releases.step_logits(output), dim=1).float().cpu().numpy()
    rows = zip(prompts, output.sequences[:, -logits.shape[1] :].tolist(), logits, strict=True)
    return [
        Trace(tuple(prompt), tuple(tokens), settings, precision, scores, path="embeddings")
        for prompt, tokens, scores in rows
    ]


def packed(model: Any, rows: Prompts, settings: Greedy, precision: Precision) -> list[Trace]:
    """Score prompts that are packed into one row, for a model that transformers declares to take such rows."""
    _require_plain_attention(model, "packed rows")
    if "mrope_section" in releases.rope_parameters(releases.decoder_config(model.config)):
        raise NotApplicable("the model's positions have several axes")
    return packed_anyway(model, rows, settings, precision)


def packed_anyway(model: Any, rows: Prompts, settings: Greedy, precision: Precision) -> list[Trace]:
    """Score prompts in one row without a mask, as trainers send them: only the positions tell where each starts."""
    if model.config.is_encoder_decoder:
        raise NotApplicable("an encoder reads a row whole, so it cannot be packed")
    if releases.RELEASE < (4, 54):
        raise NotRun(f"transformers {transformers.__version__} keeps packed rows apart only in flash attention")
    ids = torch.tensor([[token for row in rows for token in row]], device=model.device)
    positions = torch.tensor([[position for row in rows for position in range(len(row))]], device=model.device)
    first = {"input_ids": ids[:, : len(rows[0])], "use_cache": False}
    with engine_call("One pass over ids"):
        plain = model(**first).logits
    if not _same(plain, lambda: model(**first, position_ids=positions[:, : len(rows[0])]).logits):
        raise NotApplicable("the model takes no positions that are numbered from 0")
    with engine_call(f"One pass over packed rows of {[len(row) for row in rows]} tokens"):
        logits = model(input_ids=ids, position_ids=positions, use_cache=False).logits[0].float().cpu()
    passes = (forced_pass(row, len(row), None, False) for row in rows)
    return [
        Trace(*described, precision, scores.numpy(), path="packed rows")
        for described, scores in zip(passes, logits.split([*map(len, rows)]), strict=True)
    ]


def continuously(model: Any, prompts: Prompts, settings: Greedy, precision: Precision) -> list[Trace]:
    """Continuous batching with small pages and batches, so that prompts cross pages, are split, and wait their turn."""
    _require_plain_attention(model, "continuous batching")
    if "page_size" not in getattr(getattr(transformers, "ContinuousBatchingConfig", None), "__annotations__", ()):
        raise NotRun(f"inferdiff does not drive the continuous batching of transformers {transformers.__version__}")
    pages = sum(2 + (len(prompt) + settings.new_tokens) // _PAGE for prompt in prompts)
    sizes = {"page_size": _PAGE, "num_blocks": 4 * pages, "max_batch_tokens": 2 * _PAGE, "max_requests_per_batch": 4}
    config = transformers.ContinuousBatchingConfig(**sizes, return_logprobs=True, auto_switch_to_flash=False)
    asked = transformers.GenerationConfig(max_new_tokens=settings.new_tokens, do_sample=False, eos_token_id=-1)
    with engine_call(f"Continuous batching of prompts of {[len(prompt) for prompt in prompts]} tokens"):
        outputs = [*twin(model).generate_batch([*map(list, prompts)], asked, config, warmup=False).values()]
    failed = [output.error for output in outputs if output.error]
    if len(outputs) < len(prompts):
        failed.append("no output")
    if failed:
        crash = Crash("crash:request", f"Continuous batching fails on a valid request: {failed[0]}")
        crash.details["raised"] = {"type": "", "message": failed[0]}  # its thread has caught the error
        raise crash
    return [
        Trace(
            tuple(prompt),
            tuple(output.generated_tokens),
            settings,
            precision,
            logprobs=np.array(output.logprobs),
            path="paged attention",
        )
        for prompt, output in zip(prompts, outputs, strict=True)
    ]


def _same(logits: torch.Tensor, other: Callable[[], torch.Tensor]) -> bool:
    """Whether another way to feed the model is taken at all, and gives about these logits."""
    try:
        return bool(torch.allclose(logits, other(), rtol=1e-2, atol=1e-2, equal_nan=True))
    except (TypeError, ValueError, AttributeError):
        return False


def _require_plain_attention(model: Any, what: str) -> None:
    config = releases.decoder_config(model.config)
    kinds = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    declared = getattr(model, "_supports_attention_backend", False) and not getattr(model, "_is_stateful", False)
    if kinds or not declared or config.is_encoder_decoder:
        raise NotApplicable(f"transformers does not declare that this model takes {what}")


FORMS = {"embeddings": from_embeddings, "packed": packed, "packed_anyway": packed_anyway, "continuous": continuously}
