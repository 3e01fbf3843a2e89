"""The first module whose output leaves its own noise floor."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Any

import numpy as np

from inferdiff.core.activations import Layouts, Site, Sketches, Visit
from inferdiff.core.recorder import short
from inferdiff.core.trace import Floats
from inferdiff.judge.floor import EPSILON, Floor

_JUMP = 3.0
"""A module is named only if its multiple is this many times that of everything before it."""
_CALM = 0.25
"""Below this share of the limit, a module's output shows that nothing went wrong inside it."""


def multiples(engine: Sketches, truth: Sketches, plain: Sketches, dtype: str) -> dict[Site, Floats]:
    """For each site and token, the engine's error as a multiple of the floor there. NaN where it was not seen."""
    by_site = {}
    with np.errstate(invalid="ignore", over="ignore", divide="ignore"):
        for site in engine.keys() & truth.keys() & plain.keys():
            error = np.linalg.norm(engine[site] - truth[site], axis=-1)
            noise = np.linalg.norm(plain[site] - truth[site], axis=-1)
            noise = np.where(np.isfinite(noise), noise, 0.0)
            least = EPSILON[dtype] / 2 * np.linalg.norm(truth[site], axis=-1)
            floor = np.maximum(np.maximum(noise, np.median(noise)), least + np.finfo(np.float32).tiny)
            by_token = np.where(np.isinf(engine[site]).any(axis=-1), np.inf, error / floor)
            if not np.isnan(by_token).all():
                by_site[site] = by_token
    return by_site


class Layers:
    """Finds the module at fault from the multiples that ``multiples`` has measured."""

    def __init__(self, layouts: Layouts, measured: dict[Site, Floats], floor: Floor) -> None:
        self._layouts = layouts
        self._measured = measured
        self._worst = {site: float(np.nanmax(measured[site])) for site in layouts if site in measured}
        self._limit = floor.limit("logits/worst")
        self._lower_limit = floor.limit("logits/median")
        self._outputs: dict[Visit, float] = defaultdict(float)
        for site, worst in self._worst.items():
            if site.output is not None:
                self._outputs[site.visit] = max(self._outputs[site.visit], worst)
        self._sites = [site for site, worst in self._worst.items() if worst <= self._lower_limit or self._spreads(site)]

    def diagnosis(self) -> dict[str, Any]:
        """The ``module`` at fault, if one stands out, and the error ``by_layer`` for the report's plot."""
        culprit = self._culprit(self._limit) or self._culprit(self._lower_limit)
        named = culprit.module if culprit else ""
        shown: dict[str, Visit] = {}
        for visit in dict.fromkeys(site.visit for site in self._sites if site.output is not None):
            if visit == culprit or (visit.module != named and self._is_shown(visit.module, named)):
                shown.setdefault(visit.module, visit)
        by_layer = [
            {"module": name, "multiple": short(round(self._outputs[visit], 2))} for name, visit in shown.items()
        ]
        return {name: value for name, value in (("module", named), ("by_layer", by_layer)) if value}

    def _culprit(self, limit: float) -> Visit | None:
        """The module where the error first passes ``limit``, if it jumps there and does not creep up to it."""
        before = 1.0
        for site in self._sites:
            if (worst := self._worst[site]) > limit:
                return self._blamed(site, limit) if worst > _JUMP * before else None
            before = max(before, worst)
        return None

    def _blamed(self, site: Site, limit: float) -> Visit | None:
        """The innermost module that was seen to get a right input. A wrong input is the work of the caller."""
        wrong = self._measured[site] > limit
        suspects = list(self._layouts[site].callers)
        if site.output is not None:
            suspects.append(site.visit)
        for visit in reversed(suspects):
            given = Site(visit, None)
            if given not in self._layouts:  # token ids
                return visit
            seen = self._measured.get(given)
            if seen is not None and (len(seen) != len(wrong) or not np.isnan(seen[wrong]).all()):
                return visit
        return None

    def _spreads(self, site: Site) -> bool:
        """Whether the error at a site also shows in what follows it, as a fault's does.

        Two paths may rightly differ in what they keep inside a module.
        """
        after = [visit for visit in self._layouts[site].callers if visit in self._outputs]
        if not layer_of(site.visit.module):
            later = list(self._worst)[list(self._worst).index(site) :]
            later_layers = [other.visit for other in later if other.output == 0 and _is_layer(other.visit.module)]
            after += later_layers[:1]
        return all(self._outputs[visit] > _CALM * self._limit for visit in after)

    def _is_shown(self, module: str, culprit: str) -> bool:
        """Whether the plot has the module: a layer, a part of the culprit's layer, or a leaf outside the layers."""
        if layer := layer_of(module):
            part = module.removeprefix(f"{layer}.").removeprefix("layer.")
            return module == layer or (layer == layer_of(culprit) and "." not in part and layer != culprit)
        return bool(module) and not any(visit.module.startswith(f"{module}.") for visit in self._outputs)


def layer_of(module: str) -> str | None:
    """The layer that a module lies in, such as ``model.layers.3``, if it lies in one."""
    match = re.match(r".*?\.\d+(?=\.|$)", module)
    return match[0] if match else None


def _is_layer(module: str) -> bool:
    return layer_of(module) == module
