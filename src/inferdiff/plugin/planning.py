"""Before any check runs: refuse bad input, and work out the run's checks, its traffic and its stored facts."""

from __future__ import annotations

import platform
import shlex
import warnings
from dataclasses import asdict
from typing import Any

import pytest

from inferdiff import cache
from inferdiff.checks import traffic
from inferdiff.checks.goldens import DEFAULT_FOLDER
from inferdiff.checks.subject import effort_of
from inferdiff.core.options import Options
from inferdiff.core.secrets import without_secrets
from inferdiff.core.target import Target
from inferdiff.core.traffic import Traffic
from inferdiff.engines.mixins import Replays, Serves, TakesCommands
from inferdiff.environment import environment
from inferdiff.inputs.effort import Effort
from inferdiff.inputs.texts import list_texts
from inferdiff.models.logs import quiet
from inferdiff.plugin import collection
from inferdiff.plugin.run import Plan
from inferdiff.plugin.selection import Selection
from inferdiff.runner import preflight
from inferdiff.runner.loader import Loader


def make_plan(options: Options, selection: Selection, loader: Loader) -> Plan:
    """Fetches each model, and raises ``UsageError`` for what is wrong with the user's input."""
    suites = {collection.identity(item)["suite"] for item in selection.job}
    preflight.check_options(options, suites, measures_loss=bool(selection.measured_for_loss([*selection.job])))
    with warnings.catch_warnings(action="ignore"), quiet():
        targets = dict.fromkeys(selection.checks.values())
        efforts = {target: _prepare_model(target, options, selection, loader) for target in targets}
        facts = _facts(options, selection, loader)
    costs = {
        item.nodeid: collection.cost_of(item, options)
        for item, target in selection.checks.items()
        if not _is_postponed(item, efforts[target]) and selection.turns.get(item, True)
    }
    return Plan(
        checks=selection.identities(),
        costs=costs,
        run=facts,
        before=selection.no_gpu,
        goldens=str(options.goldens or DEFAULT_FOLDER) if options.update_goldens else None,
        empty_shard=selection.empty_shard,
    )


def _prepare_model(target: Target, options: Options, selection: Selection, loader: Loader) -> Effort:
    pairing = selection.pairing_of(target)
    sources = loader.prepare(pairing, target.device, runs_weights=target.model in selection.with_weights)
    return effort_of(pairing, options, sources.parameters, target.device, target.dtype)


def _is_postponed(item: pytest.Item, effort: Effort) -> bool:
    slow_path = collection.declared(item).slow_path
    return slow_path is not None and slow_path.name in effort.postponed


def _facts(options: Options, selection: Selection, loader: Loader) -> dict[str, Any]:
    """What every result stores of its run."""
    goldens = options.goldens or DEFAULT_FOLDER
    own_files = list_texts(options.texts)
    if options.prompts:
        own_files = [options.prompts, *own_files]
    most_traffic = _most_traffic(selection, loader)
    if_given = {
        "prompts_note": loader.prompts_note,
        "trust_remote_code": options.trust_remote_code,
        "server_args": options.server_args and shlex.join(without_secrets(shlex.split(options.server_args))),
        "temperature": options.temperature,
        "lora": options.lora and str(options.lora.resolve()),
        "traffic": most_traffic.requests and asdict(most_traffic),
        "shard": options.shard and selection.stored_shard(),
    }
    for pairing in selection.pairings:
        if isinstance(pairing.plugin, TakesCommands):
            if_given |= pairing.plugin.stored()
    return {
        "profile": options.profile,
        "seed": options.seed,
        "prompts": cache.fingerprint("", own_files)[:12] if own_files else None,
        "goldens": str(goldens.resolve()) if goldens.is_dir() else None,
        "python": options.python,
        "timeout": options.timeout,
        **{name: value for name, value in if_given.items() if value},
        "planned": len(selection.checks),
        **selection.stored_scope(),
        "host": platform.node(),
        "environment": environment(loads_a_model=selection.loads_a_model),
    }


def _most_traffic(selection: Selection, loader: Loader) -> Traffic:
    total = Traffic()
    for target in dict.fromkeys(selection.checks.values()):
        pairing = selection.pairing_of(target)
        if not isinstance(pairing.plugin, Serves) or isinstance(pairing.plugin, Replays):
            continue
        sizes = loader.sizes(target, pairing)
        declarations = [collection.declared(item) for item, its in selection.checks.items() if its == target]
        for declaration in declarations:
            for most_sent in declaration.sends:
                total += most_sent(sizes)
        if any(declaration.compares_output for declaration in declarations):
            total += traffic.of_pooling(sizes)  # for a closer look at an unusual error
    return total
