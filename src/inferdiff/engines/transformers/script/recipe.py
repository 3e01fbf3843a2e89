"""The recipe from which a script builds a tiny model again, read from the model's own files."""

from __future__ import annotations

import copy
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from inferdiff.engines.expressions import NeedsInferdiff
from inferdiff.engines.transformers import releases
from inferdiff.models.tiny import _SPREAD, _stream

_RECORDS = ("architectures", "dtype", "transformers_version", "_name_or_path")
"""Fields of a config that say how it was saved."""
_SAMPLE = 64
Scale = tuple[float, float]


@functools.lru_cache(maxsize=4)
def recipe(folder: Path, seed: int) -> dict[str, Any]:
    config = transformers.AutoConfig.from_pretrained(folder)
    auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    changes = _changes(config, json.loads((folder / "config.json").read_bytes()))
    with torch.random.fork_rng(devices=[]):
        blank = auto.from_config(_config(config.model_type, changes))
    built = dict(auto.from_pretrained(folder).named_parameters())
    usual = {
        name: (float(each.ndim == 1 and bool((each == 1).all())), _SPREAD) for name, each in blank.named_parameters()
    }
    kept = [name for name, each in blank.named_parameters() if not each.requires_grad and each.equal(built[name])]
    scales = {name: _scale(built[name], name, seed, scale) for name, scale in usual.items() if name not in kept}
    exceptions = {_ending(name, scales): scale for name, scale in scales.items() if scale != usual[name]}
    weights = {"seed": seed, "spread": _SPREAD, "scales": exceptions, "kept": kept}
    vocabulary = releases.decoder_config(config).vocab_size
    return {"type": config.model_type, "config": changes, "vocabulary": vocabulary} | weights


def _config(model_type: str, changes: dict[str, Any]) -> Any:
    return transformers.AutoConfig.for_model(model_type, **copy.deepcopy(changes))


def _changes(config: Any, stored: dict[str, Any]) -> dict[str, Any]:
    """Few arguments that give this config. Left out, a value follows its default in any release."""
    wanted = _plain(config.to_dict())

    def gives_it(changes: dict[str, Any]) -> bool:
        try:
            return bool(_plain(_config(config.model_type, changes).to_dict()) == wanted)
        except Exception:
            return False

    whole = _plain(json.loads(json.dumps({name: config.to_dict().get(name, stored[name]) for name in stored})))
    del whole["model_type"]
    if not gives_it(whole):
        raise NeedsInferdiff("its tiny model's config does not survive being written down")
    return _fewest(whole, gives_it)


def _fewest(values: dict[str, Any], enough: Callable[[dict[str, Any]], bool]) -> dict[str, Any]:
    for name in sorted(values, key=lambda name: -len(str(values[name]))):  # long lists often follow from a number
        if enough(rest := {key: value for key, value in values.items() if key != name}):
            values = rest
        elif isinstance(values[name], dict):
            values = values | {name: _fewest(values[name], functools.partial(_with_part, enough, values, name))}
    return values


def _with_part(enough: Callable[[dict[str, Any]], bool], values: dict[str, Any], name: str, part: Any) -> bool:
    return enough(values | {name: part})


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(name): _plain(each) for name, each in value.items() if name not in _RECORDS}
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value


def _scale(parameter: torch.Tensor, name: str, seed: int, usual: Scale) -> Scale:
    """The centre and spread that made these values of the parameter's stream."""
    values = parameter.detach().flatten()[:_SAMPLE].double().numpy()
    noise = _stream(name, seed).standard_normal(len(values))

    def fits(centre: float, spread: float) -> bool:
        return bool(np.allclose(values, centre + spread * noise, rtol=1e-6, atol=1e-7))

    if fits(*usual):
        return usual
    centre, spread = np.linalg.lstsq(np.stack([np.ones_like(noise), noise], axis=1), values, rcond=None)[0]
    rounded = ((round(float(centre), digits) + 0.0, round(float(spread), digits)) for digits in range(1, 12))
    if scale := next((each for each in rounded if fits(*each)), None):
        return scale
    raise NeedsInferdiff("its tiny model's weights cannot be made from their seed alone")


def _ending(name: str, scales: dict[str, Scale]) -> str:
    """The shortest end of a name that only parameters of its scale have."""
    parts = name.split(".")
    endings = ("." + ".".join(parts[start:]) for start in reversed(range(len(parts))))
    return next(
        ending
        for ending in endings
        if all(scale == scales[name] for other, scale in scales.items() if f".{other}".endswith(ending))
    )
