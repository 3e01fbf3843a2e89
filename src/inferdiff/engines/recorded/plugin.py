"""Recorded scores as an engine. They are judged as those of a server, which the file may describe."""

from __future__ import annotations

import copy
from typing import Self, cast

from inferdiff.core.errors import UsageError
from inferdiff.core.interfaces import Engine, EngineInfo
from inferdiff.core.listed_scores import Baseline
from inferdiff.core.options import Options
from inferdiff.core.paths import user_path
from inferdiff.core.serving import ANY_VOCABULARY
from inferdiff.engines.capabilities import capabilities
from inferdiff.engines.mixins import OpensBaselines
from inferdiff.engines.plugin import Load, Support
from inferdiff.engines.recorded.engine import RecordedEngine
from inferdiff.engines.recorded.files import holds_scores
from inferdiff.engines.recorded.reading import server_of
from inferdiff.engines.server import assumptions
from inferdiff.engines.server.dialects import dialect_of
from inferdiff.engines.server.plugin import RunsItsReference, is_a_baseline
from inferdiff.models import facts
from inferdiff.models.kinds import Name


class Recorded(RunsItsReference, OpensBaselines):
    name = "recorded"
    title = "The recorded engine"
    install = "checked from a file: inferdiff compare MODEL SCORES.jsonl"
    formats = ("scores",)
    offers = capabilities("weights records")

    def owns(self, name: Name) -> bool:
        return holds_scores(name)

    def check_options(self, options: Options) -> None:
        are_files = [self.owns(Name(model)) for model in options.models]
        has_temperature = options.temperature is not None and "temperature" not in options.from_settings
        # A replay takes the options of its whole run, which may have had files of scores beside its own model.
        if not any(are_files) and (self.name in options.engines or (has_temperature and options.replay is None)):
            flag = "--engine recorded" if self.name in options.engines else "--temperature"
            raise UsageError(f"{flag} needs a file of scores: inferdiff compare MODEL SCORES.jsonl")
        if options.prompts and (all(are_files) or (options.reference and self.owns(Name(options.reference)))):
            raise _unusable("prompts", "Recorded scores hold their own prompts", options)
        if options.lora and all(are_files):
            raise _unusable("lora", "Recorded scores are compared with one model, such as a merged adapter", options)

    def for_model(self, model: str, options: Options) -> Self:
        if options.reference is None or is_a_baseline(options.reference) or self.owns(Name(options.reference)):
            raise UsageError(
                f"Such a file is read as recorded scores, which need their model: inferdiff compare MODEL {model}"
            )
        if options.python:
            raise UsageError("--python chooses the interpreter of an engine, and recorded scores need none.")
        file = copy.copy(self)
        file.served = server_of(model)
        file._options = options
        return file

    def support_for(self, model: str, options: Options) -> Support:
        return Support(self._dtypes(), self.offers)

    def open_baseline(self, options: Options) -> Baseline:
        from inferdiff.engines.recorded.baseline import RecordedBaseline  # late: it imports torch

        return RecordedBaseline(str(options.reference), options.timeout, options.seed)

    def load_engine(self, load: Load) -> Engine:
        values = {name: fact.value for name, fact in load.artifact.facts().items()}
        precision = assumptions.precision_of(self.served, load.artifact, load.options)
        info = EngineInfo(
            version="",
            vocabulary=values.get(facts.VOCABULARY) or ANY_VOCABULARY,
            context=values.get(facts.CONTEXT),
            encoder_decoder=False,
            end_tokens=(),
            caveat=assumptions.assumptions(self.served, load.artifact, load.options),
            truncates=dialect_of(self.served).truncates(precision.weights),
        )
        temperature = load.options.temperature or 1.0
        return cast(Engine, RecordedEngine(user_path(self.served.name), precision, info, temperature))


def _unusable(flag: str, why: str, options: Options) -> UsageError:
    if flag not in options.from_settings:
        return UsageError(f"{why}, so --{flag} cannot be used. Leave it out.")
    advice = "Delete it, or set INFERDIFF_SETTINGS to a file without it, such as /dev/null"
    return UsageError(f"{why}, so the setting {flag} cannot be used. {advice}.")
