"""Recorded scores as an engine. They are judged as those of a server, which the file may describe."""

from __future__ import annotations

from typing import cast

from inferdiff.core.errors import UsageError
from inferdiff.core.interfaces import Engine, EngineInfo
from inferdiff.core.options import Options
from inferdiff.core.paths import user_path
from inferdiff.engines.plugin import Load, Pairing, capabilities
from inferdiff.engines.recorded.engine import RecordedEngine
from inferdiff.engines.recorded.reading import server_of
from inferdiff.engines.server import assumptions
from inferdiff.engines.server.dialects import dialect_of
from inferdiff.engines.server.engine import ANY_VOCABULARY
from inferdiff.engines.server.plugin import Server, is_a_baseline, is_a_record
from inferdiff.models import facts
from inferdiff.models.kinds import Name


class Recorded(Server):
    name, title = "recorded", "The recorded engine"
    install = "checked from a file: inferdiff compare MODEL SCORES.jsonl"
    formats = ("scores",)
    offers = capabilities("weights records")
    script, is_a_server = "", False

    def owns(self, name: Name) -> bool:
        return is_a_record(name)

    def check_options(self, options: Options) -> None:
        if self.name in options.engines and not any(self.owns(Name(model)) for model in options.models):
            raise UsageError("--engine recorded needs a file of scores: inferdiff compare MODEL SCORES.jsonl")

    def pair(self, model: str, options: Options) -> Pairing:
        if options.reference is None or is_a_baseline(options.reference):
            raise UsageError(f"Recorded scores need their model: inferdiff compare MODEL {model}")
        if options.python:
            raise UsageError("--python chooses the interpreter of an engine, and recorded scores need none.")
        file = Recorded()
        file.served, file._options = server_of(model), options
        computed = assumptions.computed_in(file.served, options)
        return Pairing(model, file, tuple(options.dtypes) or (computed,), self.offers, ())

    def load_engine(self, load: Load) -> Engine:
        about, known = (self.served, load.artifact, load.options), load.artifact.facts()
        size, context = (known[name].value if name in known else None for name in (facts.VOCABULARY, facts.CONTEXT))
        precision, caveat = assumptions.precision_of(*about), assumptions.assumptions(*about)
        truncates = dialect_of(self.served).truncates(precision.weights)
        info = EngineInfo("", size or ANY_VOCABULARY, context, False, (), caveat=caveat, truncates=truncates)
        return cast(Engine, RecordedEngine(user_path(self.served.name), precision, info))
