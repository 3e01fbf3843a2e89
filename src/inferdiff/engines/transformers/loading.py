"""Load a checkpoint, describe it, and keep calls on it independent of each other."""

from __future__ import annotations

import contextlib
import copy
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import torch
import transformers

from inferdiff.core.errors import NotRun, UsageError, first_line
from inferdiff.core.failures import out_of_memory
from inferdiff.core.interfaces import EngineInfo, RopeSwitch
from inferdiff.core.trace import Floats
from inferdiff.engines.transformers import hub_kernels, releases
from inferdiff.models.classes import auto_class, config_in
from inferdiff.models.remote_code import is_trusted
from inferdiff.models.stored_tensors import REPORTING, require_whole

NO_ATTENTION = "the model has no attention layers"
_KEYS_PICKED = ("index_topk", "indexer_budget", "keep_window_size")


def load(folder: Path, device: str, dtype: str, /, **implementations: str) -> Any:
    """A checkpoint's model, without hub kernels."""
    releases.require_supported()
    arguments = releases.loading_arguments(getattr(torch, dtype), implementations)
    try:
        auto, _ = _auto_class(folder)
        model, loaded = auto.from_pretrained(folder, trust_remote_code=is_trusted(), **REPORTING, **arguments)
        model = model.to(device).eval().requires_grad_(False)
    except Exception as error:
        if out_of_memory(error):
            raise NotRun(f"{device} ran out of memory while the model was loaded in {dtype}") from error
        raise UsageError(f"Cannot load the model: {folder} ({first_line(error)}).") from error
    require_whole(folder, model, loaded)
    ran_in = {(str(p.dtype).removeprefix("torch."), p.device.type) for p in model.parameters()}
    if (dtype, torch.device(device).type) not in ran_in:
        raise NotRun(f"asked for {dtype} on {device}, but the weights were loaded as {sorted(ran_in)}")
    return model


def skeleton(folder: Path) -> Any:
    """The model's modules without their weights."""
    auto, config = _auto_class(folder)
    with torch.device("meta"):
        return auto.from_config(config, trust_remote_code=is_trusted())


def _auto_class(folder: Path) -> tuple[Any, Any]:
    config = config_in(folder)
    return auto_class(config), config


def eager_twin(model: Any, device: str, dtype: str) -> Any:
    """A loaded model as ``load`` would give it with eager kernels. The model itself is not changed."""
    plain = twin(model)
    hub_kernels.remove(plain)
    plain.eval()
    plain.set_attn_implementation("eager")
    plain.set_experts_implementation("eager")
    if plain.device.type != torch.device(device).type:
        plain.to(device)  # first, so that the casts take no memory on the model's own device
    for name, parameter in plain.named_parameters():
        if parameter.is_floating_point():
            kept = stays_wide(plain, name, dtype)
            parameter.data = parameter.data.to(torch.float32 if kept else getattr(torch, dtype))
    return plain.to(device)


def stays_wide(model: Any, name: str, dtype: str) -> bool:
    """Whether loading keeps this parameter in float32."""
    kept = [*(model._keep_in_fp32_modules_strict or ())]
    if dtype == "float16":
        kept += model._keep_in_fp32_modules or ()
    return any(re.search(pattern.replace("*", ".*"), name) for pattern in kept)


def replace_weight(model: Any, name: str, values: Floats) -> torch.Tensor:
    """Give a parameter or a buffer other values. Returns the new tensor, which is tied to no other."""
    owner, _, attribute = name.rpartition(".")
    module = model.get_submodule(owner)
    replaced = torch.from_numpy(values).to(getattr(module, attribute))
    if attribute not in module._buffers:
        replaced = torch.nn.Parameter(replaced, requires_grad=False)
    setattr(module, attribute, replaced)
    return replaced


def twin(model: Any) -> Any:
    """A copy of a model with its own modules, config and buffers, which shares the weights."""
    shared = {id(p): torch.nn.Parameter(p.data, requires_grad=False) for p in model.parameters()}
    return copy.deepcopy(model, shared)


def decoder_start(model: Any) -> int:
    own = model.generation_config
    return next(token for token in (own.decoder_start_token_id, own.bos_token_id, 0) if token is not None)


@contextlib.contextmanager
def isolated(model: Any, *, forget: bool = True) -> Iterator[None]:
    """Run without TF32, and afterwards drop the state that the call left on the model's modules.

    Some models keep recurrent state or grown RoPE tables on their modules. If that leaked into the next call, a finding
    would depend on the cases before it, and could be neither shrunk nor reproduced.
    """
    before = []
    for module in model.modules() if forget else ():
        before.append((vars(module), dict(vars(module)), dict(module._buffers), dict(module._modules)))
    # The older flags: once the newer `fp32_precision` is set, torch raises wherever it reads these.
    backends: tuple[Any, ...] = (torch.backends.cuda.matmul, torch.backends.cudnn)
    allowed = [backend.allow_tf32 for backend in backends]
    try:
        for backend in backends:
            backend.allow_tf32 = False
        with torch.no_grad():
            yield
    finally:
        for backend, was_allowed in zip(backends, allowed, strict=True):
            backend.allow_tf32 = was_allowed
        for live, attributes, buffers, children in before:
            live.clear()
            live.update(attributes)
            live["_buffers"].update(buffers)
            live["_modules"].update(children)  # BigBird replaces its attention after a short input


def describe(model: Any) -> EngineInfo:
    config = releases.decoder_config(model.config)
    features = _attention_features(model, config)
    switch = _rope_switch(config)
    lacks = releases.lacks()
    if not features:
        lacks["attention"] = NO_ATTENTION
    if releases.RELEASE < (5, 0):
        lacks["compiled"] = "inferdiff drives compiled decoding in transformers 5 and later"
    elif not getattr(model, "_can_compile_fullgraph", False):
        lacks["compiled"] = "transformers does not declare that this model compiles"
    if switch is None:
        lacks["rope_switch"] = "the model has no RoPE that changes with the length"
    if config.is_encoder_decoder:
        lacks["chunked_prefill"] = "the prompt goes to an encoder, which reads it whole"
    return EngineInfo(
        version=transformers.__version__,
        vocabulary=config.vocab_size,
        context=_context(config),
        encoder_decoder=config.is_encoder_decoder,
        end_tokens=_end_tokens(model.generation_config.eos_token_id),
        rope_switch=switch,
        most_keys=_most_keys(config),
        attention_features=features,
        lacks=lacks,
    )


def _end_tokens(configured: int | list[int] | None) -> tuple[int, ...]:
    if configured is None:
        return ()
    return (configured,) if isinstance(configured, int) else tuple(configured)


def _most_keys(config: Any) -> int | None:
    """How many keys the model's sparse attention picks, if it has that."""
    for name in _KEYS_PICKED:
        if count := getattr(config, name, None):
            return cast(int, count)
    return None


def context_of(folder: Path) -> int | None:
    """The most tokens that a checkpoint takes, from its config alone."""
    return _context(releases.decoder_config(_auto_class(folder)[1]))


def _context(config: Any) -> int | None:
    switch = _rope_switch(config)
    if switch and switch.continuous:
        return int(switch.length * max(rope.get("factor", 1) for rope in _ropes(config)))
    limits = (getattr(config, name, None) for name in ("max_position_embeddings", "max_seq_len", "n_positions"))
    return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)


def has_attention(model: Any) -> bool:
    return any("Attention" in type(module).__name__ for module in model.modules())


def _attention_features(model: Any, config: Any) -> tuple[str, ...]:
    if not has_attention(model):
        return ()
    features = ["self-attention"]
    if config.is_encoder_decoder:
        features.append("cross-attention")
    if any(getattr(module, "num_key_value_groups", 1) > 1 for module in model.modules()):
        features.append("grouped heads")
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
    window = getattr(config, "sliding_window", None)
    if window and "sliding_attention" in kinds:
        features.append(f"a sliding window of {window}")
    return tuple(features)


def _ropes(config: Any) -> list[dict[str, Any]]:
    """The model's RoPE parameters: one set, or one for each type of layer."""
    rope = releases.rope_parameters(config)
    return [rope] if "rope_type" in rope else [of_layers for of_layers in rope.values() if isinstance(of_layers, dict)]


def _rope_switch(config: Any) -> RopeSwitch | None:
    for rope in _ropes(config):
        if "dynamic" in rope.get("rope_type", ""):
            return RopeSwitch(config.max_position_embeddings, continuous=True)
        if rope.get("rope_type") == "longrope":
            return RopeSwitch(rope["original_max_position_embeddings"], continuous=False)
    return None
