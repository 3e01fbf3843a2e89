"""Which of the collected checks a run has, and in which order."""

from __future__ import annotations

import re
from collections import defaultdict
from functools import cached_property
from typing import Any

import pytest

from inferdiff import __version__
from inferdiff.core.errors import UsageError
from inferdiff.core.options import SUITES, Options
from inferdiff.core.target import ANY_DTYPE, Target
from inferdiff.core.words import plural
from inferdiff.engines.mixins import StartsServer
from inferdiff.engines.pairing import Pairing
from inferdiff.environment import missing_device
from inferdiff.models.logs import quiet
from inferdiff.models.schemes import split_name
from inferdiff.plugin import collection, declarations
from inferdiff.report import shards
from inferdiff.runner import groups, libraries, preflight, turns
from inferdiff.runner.plan import plan
from inferdiff.runner.questions import questions

_SAME_IN_EACH_SHARD = (
    *("reference", "profile", "seed", "windows", "budget", "source_template"),
    *("served_model", "server_args", "temperature", "trust_remote_code"),
)
_ASKS_FOR_A_GPU = re.compile(r"(?<!not )\bgpu\b|\bnot cpu\b")
_CORPORA = {"text", "code"}
"""The options whose files are meant for measuring a loss."""


class Selection:
    def __init__(self, options: Options) -> None:
        self._options = options
        self.error: str | None = None
        self.no_gpu: str | None = None
        self.job: dict[pytest.Item, Target] = {}
        """The checks of all shards."""
        self.checks: dict[pytest.Item, Target] = {}
        self._filled = 0
        self._engines: dict[str, set[str]] = defaultdict(set)
        """For each suite that was collected, those that it has a check for."""
        self._narrowed = False
        self.loads_a_model = True
        """Known once the checks are collected."""

    @cached_property
    def pairings(self) -> list[Pairing]:
        try:
            self.loads_a_model = libraries.loads_a_model(self._options)
            if self.loads_a_model:
                libraries.import_model_libraries()
            with quiet():
                return plan(self._options)
        except UsageError as error:
            self.error = str(error)
            return []

    def stop_servers(self) -> None:
        """Stop each server that planning has started."""
        for pairing in vars(self).get("pairings", ()):
            if isinstance(pairing.plugin, StartsServer):
                pairing.plugin.stop()

    def parametrize(self, metafunc: pytest.Metafunc) -> None:
        suite = metafunc.definition.path.stem.removeprefix("test_")
        self._engines[suite] |= collection.parametrize(metafunc, self.pairings, self._devices(metafunc.config))

    def _devices(self, config: pytest.Config) -> dict[str, str]:
        """The devices of the checks, each with its marker.

        inferdiff does not choose a server's device. So a server is checked once, under the marker that ``-m`` asks for.
        """
        device = self._options.device
        asked = "gpu" if _ASKS_FOR_A_GPU.search(config.option.markexpr) else "cpu"
        if not self.loads_a_model:
            return {device or "cpu": asked}
        if device:
            return {device: "cpu" if device == "cpu" else "gpu"}
        both = {"cpu": "cpu", "cuda": "gpu"}
        return {device: marker for device, marker in both.items() if marker == asked or not self._options.command}

    def missing_device(self, target: Target) -> str | None:
        """Why a check's device cannot be used. A run that loads no model uses none, and nor does a recording."""
        return missing_device(target.device) if self.loads_a_model and not self._options.records else None

    def choose(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        """Leaves in ``items`` this run's checks, and after them the tests that are no checks."""
        options = self._options
        single = config.option.keyword or config.option.deselect or any("::" in argument for argument in config.args)
        self._narrowed = bool(single) or self._engines.keys() < set(SUITES)
        targets = {item: target for item in items if (target := collection.target_of(item))}
        chosen = [item for item in targets if collection.is_selected(item, options)]
        placeholders = set(filter(collection.is_placeholder, items))
        if (targets or placeholders) and not chosen:
            self.error = self.error or preflight.why_no_check(options)
        missing = {item: reason for item in chosen if (reason := self.missing_device(targets[item]))}
        if missing and not config.option.collectonly:
            reason = next(iter(missing.values()))
            self.no_gpu = f"{reason}, so {plural(len(missing), 'GPU check')} did not run."
            if len(missing) == len(chosen):
                self.error = f"{reason}, so no check ran."
            else:
                chosen = [item for item in chosen if item not in missing]
        chosen = collection.in_order(chosen, options, self.pairings)
        self.checks = self.job = {item: targets[item] for item in chosen}
        if options.shard:
            index, count = options.shard
            shard_of = groups.deal(self._paths(), count)
            self._filled = len(set(shard_of.values()))
            self.checks = {item: target for item, target in self.job.items() if shard_of[item] == index - 1}
        config.hook.pytest_deselected(items=[item for item in targets if item not in self.checks])
        items[:] = [*self.checks, *(item for item in items if item not in targets and item not in placeholders)]

    def identities(self) -> dict[str, dict[str, Any]]:
        """By pytest's node id, the fields of each check's result that are known before it runs."""
        return {item.nodeid: collection.identity(item) | {"reference": self._options.reference} for item in self.checks}

    def grouped(self, workers: int) -> list[list[pytest.Item]]:
        return groups.split({item: path for item, path in self._paths().items() if item in self.checks}, workers)

    def pairing_of(self, target: Target) -> Pairing:
        return collection.pairing_of(target, self.pairings)

    def measured_for_loss(self, items: list[pytest.Item]) -> dict[Target, Pairing]:
        targets = (self.job[item] for item in items if _CORPORA & {*collection.declared(item).reads})
        return {target: self.pairing_of(target) for target in targets}

    @cached_property
    def turns(self) -> dict[pytest.Item, bool]:
        """Whether each check that takes turns has one."""
        named = {item: collection.identity(item) for item in self.job if collection.declared(item).compiles}
        taking = {
            item: (check["suite"], check["check"], self.job[item])
            for item, check in named.items()
            if turns.are_taken(self._options, check["device"])
        }
        chosen = turns.with_a_turn(taking)
        return {item: item in chosen for item in taking}

    @cached_property
    def with_weights(self) -> set[str]:
        """The models whose weights run."""
        return {target.model for target in self.job.values() if target.dtype != ANY_DTYPE}

    @property
    def empty_shard(self) -> str | None:
        if not self._options.shard or self.checks or not self.job:
            return None
        name = "/".join(map(str, self._options.shard))
        filled = plural(self._filled, "shard")
        return f"Shard {name} has no check: this job's models and dtypes fill only {filled}."

    def stored_scope(self) -> dict[str, Any]:
        """What the whole job is asked, and the suites in which it has nothing to ask of each engine."""
        planned = [
            collection.identity(item) | {"compares_output": collection.declared(item).compares_output}
            for item in self.job
        ]
        asked = questions(self._options, self.pairings, planned, declarations.readers(), narrowed=self._narrowed)
        engines = dict.fromkeys(pairing.engine for pairing in self.pairings)
        return {
            "narrowed": self._narrowed or self._options.chooses_checks,
            "asked": [question.stored() for question in asked if self._options.replay is None],
            "no_check": {name: [suite for suite, own in self._engines.items() if name not in own] for name in engines},
        }

    def stored_shard(self) -> dict[str, Any]:
        assert self._options.shard
        checks = sorted([item.path.name, item.name] for item in self.job)
        settings = {name: getattr(self._options, name) for name in _SAME_IN_EACH_SHARD}
        job = [__version__, checks, settings, preflight.input_digests(self._options)]
        return shards.stored(self._options.shard, self._filled, job)

    def _paths(self) -> dict[pytest.Item, groups.Path]:
        """Quantizations of one original stay together as long as they can, because they share its passes."""
        peers = {target.model for target in self.measured_for_loss([*self.job])}
        originals = {model: ("of", self._options.reference or split_name(model)[0]) for model in peers}
        return {
            item: (originals.get(target.model, target.model), target.model, target) for item, target in self.job.items()
        }
