"""Turn a check's settings into arguments of ``generate``, and confirm afterwards that they took effect."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Sequence
from typing import Any

import torch
import transformers

from inferdiff.core.errors import NotRun
from inferdiff.core.trace import Beam, Decoding, Greedy
from inferdiff.engines.transformers import releases
from inferdiff.engines.transformers.loading import decoder_start, twin
from inferdiff.engines.transformers.passes import Pass

_CACHE_CLASSES = {
    "dynamic": "DynamicCache",
    "offloaded": "DynamicCache",
    "static": "StaticCache",
    "offloaded_static": "StaticCache",
    "float8": "QuantizedCache",
}


def inputs(
    model: Any, prompts: Sequence[Sequence[int]], prefix: Sequence[int], pad: int
) -> tuple[dict[str, torch.Tensor], list[int]]:
    """A padded batch, and how much padding stands before each row of the decoder."""
    has_encoder = model.config.is_encoder_decoder
    rows = [[*prompt] if has_encoder else [*prompt, *prefix] for prompt in prompts]
    width = max(map(len, rows))

    def padded(row: list[int], filler: int) -> list[int]:
        fill = [filler] * (width - len(row))
        return row + fill if has_encoder else fill + row

    batch = {
        "input_ids": [padded(row, pad) for row in rows],
        "attention_mask": [padded([1] * len(row), 0) for row in rows],
    }
    if has_encoder:
        batch["decoder_input_ids"] = [[decoder_start(model), *prefix]] * len(rows)
        batch["decoder_attention_mask"] = [[1] * (1 + len(prefix))] * len(rows)
    paddings = [0 if has_encoder else width - len(row) for row in rows]
    return {name: torch.tensor(value, device=model.device) for name, value in batch.items()}, paddings


def last_logits(model: Any, count: int) -> dict[str, int]:
    """The argument that spares a model the logits before the last ``count``, if it takes one."""
    return {"logits_to_keep": count} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}


def arguments(model: Any, settings: Decoding) -> dict[str, Any]:
    """The keyword arguments of ``generate`` for these settings, without those that this release does not know."""
    chosen: dict[str, Any] = {
        "max_new_tokens": settings.new_tokens,
        "eos_token_id": list(settings.end_tokens) or None,
        "do_sample": False,
        "use_cache": True,
        "disable_compile": True,
        "return_dict_in_generate": True,
    }
    if settings.cache:
        if "offloaded" in settings.cache and model.device.type == "cpu":
            raise NotRun("an offloaded cache needs a CUDA device")
        chosen |= releases.cache_arguments(model, settings.cache)
    if isinstance(settings, Beam):
        chosen |= {
            "num_beams": settings.width,
            "num_return_sequences": settings.width,
            "length_penalty": settings.length_penalty,
            "early_stopping": settings.early_stopping,
            "output_scores": True,
        }
        if settings.allowed:
            chosen["prefix_allowed_tokens_fn"] = lambda row, tokens: list(settings.allowed)
    elif isinstance(settings, Greedy):
        chosen |= {"output_logits": True, "prefill_chunk_size": settings.chunk}
        if settings.compiled:
            chosen |= {"disable_compile": False, "compile_config": _compile_config()}
        if settings.draft:
            chosen |= releases.draft_arguments(model, settings.end_tokens)
        if settings.draft == "lookup":
            chosen["prompt_lookup_num_tokens"] = settings.draft_tokens
        elif settings.draft == "assistant":
            chosen["assistant_model"] = _assistant(model, settings.draft_tokens)
    newer = ("disable_compile", "prefill_chunk_size")
    return {
        name: value for name, value in chosen.items() if name not in newer or hasattr(model.generation_config, name)
    }


def _compile_config() -> Any:
    """The default config, with which ``generate`` compiles by itself on a GPU, but for a CPU too."""
    config = transformers.CompileConfig()
    config._compile_all_devices = True
    return config


def _assistant(model: Any, draft_tokens: int) -> Any:
    """The model itself, made wrong at every third step, so that drafts are both accepted and rejected."""
    assistant = twin(model)
    for module in assistant.modules():  # the recording hooks belong to the model under test
        module._forward_pre_hooks.clear()
        module._forward_hooks.clear()
    assistant.generation_config.update(
        num_assistant_tokens=draft_tokens, num_assistant_tokens_schedule="constant", assistant_confidence_threshold=0.0
    )
    steps = itertools.count(1)

    def spoil(module: Any, args: Any, output: Any) -> None:
        if next(steps) % 3 == 0:
            output.logits = output.logits.roll(1, dims=-1)

    assistant.register_forward_hook(spoil)
    return assistant


def prove(settings: Decoding, output: Any, passes: Sequence[Pass], start: int) -> str:
    """Say what ran, or raise ``NotRun`` if the engine ignored a setting."""
    cache = releases.cache_in(output)
    cache = getattr(cache, "self_attention_cache", cache)
    proof = [] if cache is None else [releases.cache_class(cache)]
    if passes and passes[0].length > start + getattr(settings, "draft_tokens", 0):
        raise NotRun("generate feeds this model tokens of its own, so a plain pass is not what it computes")
    if settings.cache:
        offloads = bool(getattr(cache, "offloading", False))
        if proof != [_CACHE_CLASSES[settings.cache]] or offloads != ("offloaded" in settings.cache):
            raise NotRun(f"the engine ignored the request for a {settings.cache} cache")
    if isinstance(settings, Beam):
        proof.append("beam search")
    elif isinstance(settings, Greedy):
        if settings.chunk:
            if start <= settings.chunk or passes[0].length != settings.chunk:
                raise NotRun("the prompt was not split into chunks")
            proof.append("prefill in chunks")
        if settings.draft:
            if passes[0].length == start and all(later.length == 1 for later in passes[1:]):
                raise NotRun("no draft was proposed")
            proof.append("drafts verified")
    return ", ".join(proof)
