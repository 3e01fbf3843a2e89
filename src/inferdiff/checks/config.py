"""Compare what a release of transformers loaded with what the checkpoint's ``config.json`` says.

The engine and its reference share one reading of the config, so no comparison of their outputs can show a wrong one.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from inferdiff.checks.evidence import Evidence
from inferdiff.core.compared import Against, Aspect
from inferdiff.core.errors import Finding, NotApplicable
from inferdiff.core.loaded_config import LoadedConfig
from inferdiff.models import facts
from inferdiff.models.facts import Fact
from inferdiff.models.json_files import read_config
from inferdiff.models.stored_tensors import HEAD, UNTIE, UNTIED, stores_two_tied_matrices

Fields = Mapping[str, Any]

_SCALINGS = ("linear", "dynamic", "yarn", "llama3", "longrope")
_NAMES = {"rope_theta": facts.ROPE_BASE, "partial_rotary_factor": "share of each head that RoPE turns"}


class _Setting(NamedTuple):
    name: str
    field: str
    written: Any
    loaded: Any


def loaded_as_written(folder: Path, loaded: LoadedConfig, evidence: Evidence) -> None:
    whole = read_config(folder.absolute() / "config.json")
    written = whole.get("text_config") or whole
    rows = [
        facts.row(setting.name, Fact(setting.written, setting.field), Fact(setting.loaded, setting.field))
        for setting in (*_numbers(written, loaded.numbers), *_ropes(written, loaded.rope))
    ]
    if not rows:
        raise NotApplicable("config.json states none of the settings that are compared")
    evidence.details["config"] = rows
    evidence.cases = len(rows)
    evidence.record(Aspect.SETTINGS, Against.ORIGINAL, len(rows))
    release = f"transformers {loaded.release}"
    if wrong := [row for row in rows if not row["same"]]:
        clauses = (
            f"{row['name']} is {row['original']} ({row['field']}), and {release} loads {row['converted']}"
            for row in wrong
        )
        finding = Finding("config", f"In config.json, the {'. The '.join(clauses)}.")
        advice = _advice(written, loaded.release)
        finding.hint = f"The engine and its reference both run the model as it was loaded. {advice}"
        finding.diagnosis["tensor"] = wrong[0]["field"]
        raise finding
    names = dict.fromkeys(row["name"] for row in rows)
    evidence.summary = f"{release} loads these as config.json states them: {', '.join(names)}."


def ties_only_equal_weights(folder: Path, evidence: Evidence) -> None:
    from inferdiff.models.weights import skeleton  # late: it imports torch

    differ = stores_two_tied_matrices(folder, skeleton(folder))
    if differ is None:
        raise NotApplicable("config.json does not tie the output layer to the embedding")
    evidence.record(Aspect.SETTINGS, Against.ORIGINAL)
    if differ:
        finding = Finding("config", UNTIED)
        finding.hint = (
            f"transformers 5 keeps both. Other loaders, such as vLLM and transformers 4, drop {HEAD}, and so run "
            f"another model. Merging an adapter that trained both causes this. {UNTIE}"
        )
        finding.diagnosis["tensor"] = "tie_word_embeddings"
        raise finding
    evidence.summary = "No other output layer is stored beside the embedding."


def _numbers(written: Fields, loaded: Fields) -> Iterator[_Setting]:
    for name, fields in facts.CONFIG_FIELDS.items():
        for field in fields.split():
            if _is_number(written.get(field)) and field in loaded:
                yield _Setting(name, field, written[field], loaded[field])


def _ropes(written: Fields, loaded: Fields) -> Iterator[_Setting]:
    """The settings of RoPE. Releases look for them in three places, and a file may use several. Each must hold."""
    loaded_ropes = _by_layer_type(loaded)
    places = {
        "": {key: written[key] for key in _NAMES if key in written},
        "rope_parameters.": written.get("rope_parameters"),
        "rope_scaling.": written.get("rope_scaling"),
    }
    for place, stated in places.items():
        if not isinstance(stated, dict):
            continue
        for layer_type, written_rope in _by_layer_type(stated).items():
            if loaded_rope := loaded_ropes.get(layer_type or "full_attention") or loaded_ropes.get(""):
                prefix = f"{place}{layer_type}." if layer_type else place
                yield from _rope(written_rope, loaded_rope, prefix)


def _rope(written: Fields, loaded: Fields, prefix: str) -> Iterator[_Setting]:
    type_key = "rope_type" if "rope_type" in written else "type"
    if written.get(type_key) in _SCALINGS and loaded.get("rope_type", "default") == "default":
        yield _Setting(facts.ROPE_SCALING, prefix + type_key, written[type_key], None)
    for key, value in written.items():
        if _is_number(value) and _is_number(loaded.get(key)):
            yield _Setting(_NAMES.get(key, f"RoPE {key}"), prefix + key, value, loaded[key])


def _by_layer_type(rope: Fields) -> dict[str, Fields]:
    """RoPE's parameters for each type of layer. If all layers share them, the type is the empty string."""
    return {name: parameters for name, parameters in rope.items() if isinstance(parameters, dict)} or {"": rope}


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _advice(written: Fields, release: str) -> str:
    if "rope_parameters" not in written:
        return "Use another release, or correct the field."
    if release.startswith("4."):
        return (
            "transformers 4 does not read rope_parameters. Use transformers 5, or repeat those values at the top level "
            "of config.json: the base as rope_theta, and any scaling as rope_scaling."
        )
    return (
        "transformers 5 prefers rope_parameters to a rope_theta beside it, and drops all of rope_parameters if there "
        "is a rope_scaling. State all of RoPE in rope_parameters alone."
    )
