"""What differs between releases of transformers, from 4.39 on.

A worker may hold any of them. A call that a release does not understand would look like that release's crash, so each
difference is bridged here or ends as ``NotRun``.
"""

from __future__ import annotations

import contextlib
import datetime
import functools
import inspect
import re
import sys
from collections.abc import Sequence
from typing import Any
from unittest import mock

import transformers
from transformers import cache_utils, modeling_utils
from transformers.generation import configuration_utils

from inferdiff.core.errors import NotRun, first_line

RELEASE = tuple(map(int, re.findall(r"\d+", transformers.__version__)[:2]))
_OLDEST = (4, 39)
CACHE_NAMES = ("cache", "past_key_values", "cache_params")

_OLD_REFUSALS = (
    r"`model_kwargs` are not used by the model",
    r"does not support `?(the )?`?cache_implementation",
    r"`cache_implementation` that is not compatible with this model",
    r"Passing both `cache_implementation`",
    r"assisted generat\w+ is not supported",
    r"Cannot use prefill chunking without a cache",
)
REFUSALS = _OLD_REFUSALS if RELEASE < (5, 0) else ()
"""How transformers 4 says that it does not offer a path. From a later release, the same words are a crash."""


def require_supported() -> None:
    if RELEASE < _OLDEST:
        raise NotRun(
            f"inferdiff drives transformers {_OLDEST[0]}.{_OLDEST[1]} and later, not {transformers.__version__}"
        )


def loading_arguments(dtype: Any, implementations: dict[str, str]) -> dict[str, Any]:
    """The arguments of ``from_pretrained`` for a model without hub kernels, which a GPU would otherwise get."""
    chooses_experts = hasattr(transformers.PreTrainedModel, "set_experts_implementation")  # before, all were eager
    known = {name: value for name, value in implementations.items() if chooses_experts or "experts" not in name}
    plain = {"use_kernels": False} if RELEASE >= (5, 0) else {}
    return {"dtype" if RELEASE >= (4, 56) else "torch_dtype": dtype, **known, **plain}


def excuse_tokenizer(error: Exception) -> None:
    """Raise ``NotRun`` under transformers 4, which does not read all tokenizers that later releases write."""
    if RELEASE < (5, 0):
        raise NotRun(
            f"transformers {transformers.__version__} cannot load this tokenizer ({first_line(error)})"
        ) from error


def decoder_config(config: Any) -> Any:
    nested = hasattr(config, "get_text_config") and not config.is_encoder_decoder
    return config.get_text_config(decoder=True) if nested else config


def rope_parameters(config: Any) -> dict[str, Any]:
    if RELEASE >= (5, 0):
        return getattr(config, "rope_parameters", None) or {}
    scaling = getattr(config, "rope_scaling", None)
    if not scaling:
        return {}
    kind = scaling.get("rope_type") or scaling.get("type", "")
    original = getattr(config, "original_max_position_embeddings", config.max_position_embeddings)
    return {"original_max_position_embeddings": original, **scaling, "rope_type": {"su": "longrope"}.get(kind, kind)}


def whole_rope(config: Any) -> dict[str, Any]:
    """The RoPE parameters with their base, which transformers 4 keeps apart, and under other names in some models."""
    rope = rope_parameters(config)
    if RELEASE >= (5, 0):
        return rope
    base = getattr(config, "rope_theta", None) or getattr(config, "rotary_emb_base", None)
    share = getattr(config, "partial_rotary_factor", None) or getattr(config, "rotary_pct", None)
    rope = rope | {"rope_theta": base, "partial_rotary_factor": share} if base else {}
    if local := getattr(config, "rope_local_base_freq", None) or getattr(config, "local_rope_theta", None):
        return {"full_attention": rope, "sliding_attention": {"rope_theta": local}}
    return rope


def lacks() -> dict[str, str]:
    """The capabilities that this release does not have, each with the reason."""
    missing = {}
    if RELEASE < (5, 0):
        missing["one_beam"] = "transformers 4 always sends one beam to greedy search"
    if not hasattr(transformers.GenerationConfig(), "prefill_chunk_size"):
        missing["chunked_prefill"] = f"transformers {transformers.__version__} has no chunked prefill"
    return missing


def required_settings(model: Any) -> dict[str, Any]:
    """The generation settings that must stay. In transformers 4, a model with sliding layers works with one cache."""
    kind = getattr(model.config, "cache_implementation", None) if RELEASE < (5, 0) else None
    return {"cache_implementation": kind} if kind else {}


def cache_arguments(model: Any, kind: str) -> dict[str, Any]:
    """The arguments that ask ``generate`` for a kind of cache."""
    if required := required_settings(model).get("cache_implementation"):
        raise NotRun(f"in transformers {transformers.__version__}, this model needs its {required} cache")
    if kind == "float8":
        if not hasattr(cache_utils, "Fp8QuantizedLayer"):
            raise NotRun(f"transformers {transformers.__version__} has no float8 cache")
        return {"cache_implementation": "quantized", "cache_config": {"backend": "fp8"}}
    if RELEASE >= (5, 0) or kind in getattr(configuration_utils, "ALL_CACHE_IMPLEMENTATIONS", ("static",)):
        return {"cache_implementation": kind}
    if kind == "dynamic":  # the default, before it had a name
        return {}
    raise NotRun(f"transformers {transformers.__version__} has no {kind} cache")


def without_refused_mask(model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """The inputs without a mask that hides nothing, for the recurrent models of transformers 4 that refuse one."""
    if RELEASE >= (5, 0) or not inputs["attention_mask"].all():
        return inputs
    return {name: value for name, value in inputs.items() if name != "attention_mask" or takes(model, name)}


def takes(model: Any, argument: str) -> bool:
    """Whether ``generate`` hands this argument on. It raises for any other."""
    methods = (model.forward, model.prepare_inputs_for_generation)
    return any(argument in inspect.signature(method).parameters for method in methods)


def draft_arguments(model: Any, end_tokens: Sequence[int]) -> dict[str, Any]:
    """The arguments that older releases need to draft. They need an end token, so they get one that no model has."""
    if RELEASE >= (5, 27):
        return {}
    return {"eos_token_id": list(end_tokens) or [decoder_config(model.config).vocab_size], "output_scores": True}


def step_logits(output: Any) -> Any:
    """The logits of each step. Older releases give a draft's logits with its rejected positions, so take scores."""
    return output.scores if output.logits[0].ndim == 3 else output.logits


def visible_chunks(model: Any) -> contextlib.AbstractContextManager[object]:
    """Send the chunks of a prompt through the hooks that prove them. transformers 4 calls ``forward`` directly."""
    if RELEASE >= (5, 0) or not hasattr(model, "_prefill_chunking"):
        return contextlib.nullcontext()
    forward, feed = model.forward, model._prefill_chunking

    @functools.wraps(forward)  # generate reads its signature
    def through_the_hooks(**inputs: Any) -> Any:
        with mock.patch.object(model, "forward", forward):
            return model(**inputs)

    def feed_visibly(*arguments: Any, **keywords: Any) -> Any:
        with mock.patch.object(model, "forward", through_the_hooks):
            return feed(*arguments, **keywords)

    return mock.patch.object(model, "_prefill_chunking", feed_visibly)


def fixed_date() -> contextlib.AbstractContextManager[object]:
    """Stop the clock that chat templates can read. Early releases give them none."""
    templates = sys.modules.get("transformers.utils.chat_template_utils")
    if not hasattr(templates, "datetime"):
        return contextlib.nullcontext()
    return mock.patch.object(templates, "datetime", mock.Mock(now=lambda: datetime.datetime(2025, 1, 1)))


def cache_in(values: Any) -> Any:
    """The cache among the arguments of a pass, or in the output of ``generate``."""
    return next((values[name] for name in CACHE_NAMES if values.get(name) is not None), None)


def cache_argument(model: Any, cache: Any) -> dict[str, Any]:
    parameters = inspect.signature(model.forward).parameters
    return {next((name for name in CACHE_NAMES if name in parameters), CACHE_NAMES[0]): cache}


def cache_class(cache: Any) -> str:
    """The name of a cache's class. transformers 4 hands a dynamic cache back as tuples."""
    return "DynamicCache" if isinstance(cache, tuple) else type(cache).__name__


def cached_length(cache: Any) -> int:
    if cache is None:
        return 0
    return int(cache[0][0].shape[-2] if isinstance(cache, tuple) else cache.get_seq_length())


def set_attention(model: Any, implementation: str) -> None:
    if hasattr(model, "set_attn_implementation"):
        model.set_attn_implementation(implementation)
    elif implementation != model.config._attn_implementation:
        if not hasattr(sys.modules[type(model).__module__], "ALL_ATTENTION_FUNCTIONS"):
            raise NotRun(f"in transformers {transformers.__version__}, this model keeps the attention it loaded with")
        model.config._attn_implementation = implementation


def attention_overrides() -> Any:
    """The mapping whose entries replace the attention functions."""
    return getattr(modeling_utils.ALL_ATTENTION_FUNCTIONS, "_local_mapping", modeling_utils.ALL_ATTENTION_FUNCTIONS)
