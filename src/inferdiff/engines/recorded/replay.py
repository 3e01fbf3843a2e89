"""A recording in the place of its server. The checks run as they would live, and get their answers from its tapes."""

from __future__ import annotations

import copy
from collections.abc import Collection
from dataclasses import replace
from typing import Any, Self, cast

from inferdiff.core.errors import Finding, UsageError
from inferdiff.core.interfaces import Engine
from inferdiff.core.options import PROFILES, SUITES, Options
from inferdiff.core.paths import user_path
from inferdiff.core.prompt import ChatPrompt
from inferdiff.core.sampler import Sampler
from inferdiff.core.serving import FittingPenalties
from inferdiff.core.tape import Tape
from inferdiff.core.words import printable
from inferdiff.engines.mixins import Replays
from inferdiff.engines.plugin import Load, Support
from inferdiff.engines.recorded import recordings
from inferdiff.engines.recorded.recordings import Asked, Recording
from inferdiff.engines.server.advice import OWN_PENALTIES
from inferdiff.engines.server.engine import ServerEngine
from inferdiff.engines.server.plugin import Server, is_a_baseline
from inferdiff.inputs.effort import Effort
from inferdiff.models.artifact import Artifact
from inferdiff.models.kinds import Name
from inferdiff.models.urls import address_of


class ReplayedServer(Server, Replays):
    """Its results have the engine of a live server's, so the same known issues apply."""

    _recording: Recording

    def owns(self, name: Name) -> bool:
        return name.is_a_recording

    def completed(self, options: Options, given: Collection[str]) -> Options:
        paths = [name.path for name in map(Name, options.models) if self.owns(name)]
        if not paths:
            return options
        asked = recordings.header_in(paths[0]).asked
        recorded: dict[str, Any] = {"seed": asked.seed, "dtypes": asked.dtypes}
        if asked.profile in PROFILES:
            recorded["profile"] = asked.profile
        if not options.chooses_checks:
            recorded |= {"suites": asked.suites or SUITES, "checks": asked.checks}
        return replace(options, **{name: value for name, value in recorded.items() if name not in given})

    def full_name(self, model: str, options: Options) -> str:
        return model

    def for_model(self, model: str, options: Options) -> Self:
        if options.reference is None or is_a_baseline(options.reference):
            raise UsageError(f"A recording is judged against its model: inferdiff compare MODEL {model}")
        if options.python or options.lora:
            raise UsageError(f"A recording has no use for {'--python' if options.python else '--lora'}. Leave it out.")
        plugin = copy.copy(self)
        plugin._recording = Recording(user_path(model))
        plugin._options = options
        plugin.served = plugin._recording.header.server
        address_of(plugin.served.root)  # scripts get it
        _require_the_same_options(model, plugin._recording.header.asked, options)
        return plugin

    def support_for(self, model: str, options: Options) -> Support:
        support = super().support_for(model, options)
        return replace(support, offers=support.offers - {"soak"})

    def check_files(self, artifact: Artifact, reference: str | None) -> None:
        header = self._recording.header
        actual = recordings.facts_of(artifact, self.served, self._options)
        differences = [
            f"{name} {actual[name]} against {recorded}"
            for name, recorded in header.model_facts.items()
            if actual.get(name, recorded) != recorded
        ]
        if differences:
            of_the_file = printable(f"{header.model}: {'; '.join(differences)}")
            path = self._recording.path
            raise UsageError(f"{reference} is not the model that {path} was recorded for, which is {of_the_file}.")

    def load_engine(self, load: Load) -> Engine:
        unconnected = cast(ServerEngine, super().load_engine(load))
        self._client = None
        return cast(Engine, _Queries(unconnected, self._recording.header.why_seeds_are_ignored))

    @property
    def effort(self) -> Effort:
        return self._recording.header.asked.effort

    def tape_of(self, check: str) -> Tape:
        return self._recording.tape_of(check)


class _Queries:
    """All of a server that needs no request. It has no method for any call, so nothing can be sent."""

    def __init__(self, engine: ServerEngine, why_seeds_are_ignored: str | None) -> None:
        self.info = engine.info
        self.completions = engine.completions
        """Spells the requests of a script."""
        self.chat_spec = engine.chat_spec
        self.hide_key = engine.hide_key
        self.requests_sent = engine.requests_sent
        self._why_seeds_are_ignored = why_seeds_are_ignored

    def adviser(self) -> _Adviser:
        return _Adviser(self._why_seeds_are_ignored)


class _Adviser:
    """It cannot read the server's configuration, so it gives only the advice that holds for any."""

    def __init__(self, why_seeds_are_ignored: str | None) -> None:
        self._why_seeds_are_ignored = why_seeds_are_ignored

    def on_template(self, finding: Finding, prompt: ChatPrompt) -> None:
        """The check's own hint stands."""

    def on_penalty(self, finding: Finding, own: Sampler, fitting: FittingPenalties | None) -> None:
        finding.hint = f"{finding.hint} {OWN_PENALTIES}"

    def on_truncation(self, finding: Finding) -> None:
        """The check's own hint stands."""

    def why_seeds_are_ignored(self) -> str | None:
        return self._why_seeds_are_ignored


def _require_the_same_options(file: str, asked: Asked, options: Options) -> None:
    """Other options would lead to other requests. A replayed finding brings its own prompt."""
    for flag, recorded, given in (("seed", asked.seed, options.seed), ("profile", asked.profile, options.profile)):
        if recorded != given:
            raise UsageError(f"{file} was recorded with --{flag} {recorded}, so it cannot be judged with {given}.")
    if options.replay is not None or asked.prompts == recordings.digest_of_prompts(options):
        return
    if asked.prompts is None:
        raise UsageError(f"{file} was recorded without --prompts. Leave it out, or record again with it.")
    raise UsageError(f"{file} was recorded with other prompts. Give the same file with --prompts.")
