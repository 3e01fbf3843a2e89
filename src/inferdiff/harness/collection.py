"""Turn each check into one pytest item for each model, engine, device and dtype."""

from __future__ import annotations

import inspect
import itertools
from typing import Any

import pytest

from inferdiff.harness.subject import Target
from inferdiff.options import DTYPES, Options

MARKERS = (
    "cpu: an inferdiff check on the CPU",
    "gpu: an inferdiff check on a CUDA device",
    "inferdiff_needs(capability): the check does not apply to a model that lacks this",
    "inferdiff_float32(reason): the check says nothing in 16 bits",
)
TARGET = "inferdiff_target"
NEEDS, FLOAT32_ONLY = "inferdiff_needs", "inferdiff_float32"


def needs(capability: str) -> pytest.MarkDecorator:
    return pytest.mark.inferdiff_needs(capability)


def float32_only(reason: str) -> pytest.MarkDecorator:
    return pytest.mark.inferdiff_float32(reason)


def parametrize(metafunc: pytest.Metafunc, options: Options) -> None:
    dtypes = options.dtypes or DTYPES
    if "float32" in dtypes and metafunc.definition.get_closest_marker(FLOAT32_ONLY):
        dtypes = ["float32"]
    devices = [options.device] if options.device else ["cpu", "cuda"]
    targets = itertools.starmap(Target, itertools.product(options.models, options.engines, devices, dtypes))
    marks = {True: pytest.mark.cpu, False: pytest.mark.gpu}
    params = [pytest.param(target, id=str(target), marks=marks[target.device == "cpu"]) for target in targets]
    metafunc.parametrize(TARGET, params)


def target_of(item: pytest.Item) -> Target | None:
    target: Target | None = _params(item).get(TARGET)
    return target


def identity(item: pytest.Item) -> dict[str, Any]:
    """The fields of a result that are known before the check runs."""
    assert isinstance(item, pytest.Function)
    variant = ",".join(str(value) for name, value in _params(item).items() if name != TARGET)
    return {
        "suite": item.path.stem.removeprefix("test_"),
        "check": item.originalname.removeprefix("test_") + (f"[{variant}]" if variant else ""),
        "promise": " ".join((inspect.getdoc(item.function) or "").split("\n\n")[0].split()),
        **vars(target_of(item)),
    }


def is_selected(item: pytest.Item, options: Options) -> bool:
    named = identity(item)
    if options.replay is not None:
        return named["suite"] in options.suites and named["check"] in options.checks
    name = f"{named['suite']}/{named['check']}"
    return named["suite"] in options.suites and (not options.checks or any(text in name for text in options.checks))


def load_order(item: pytest.Item, options: Options) -> tuple[int, ...]:
    """Checks come first, grouped so that each model loads once in each dtype. Other tests keep their order."""
    if (target := target_of(item)) is None:
        return (1,)
    return (
        0,
        options.models.index(target.model),
        options.engines.index(target.engine),
        target.device == "cpu",
        DTYPES.index(target.dtype),
        options.suites.index(identity(item)["suite"]),
    )


def _params(item: pytest.Item) -> dict[str, Any]:
    return dict(item.callspec.params) if hasattr(item, "callspec") else {}
