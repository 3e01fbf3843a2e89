"""Recorded scores as an engine. They are judged as those of a server, which the file may describe."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, cast

from inferdiff.core.errors import UsageError
from inferdiff.core.interfaces import Engine, EngineInfo
from inferdiff.core.options import DTYPES, Options
from inferdiff.core.paths import user_path
from inferdiff.engines.plugin import Load, Pairing, capabilities
from inferdiff.engines.recorded.engine import RecordedEngine
from inferdiff.engines.recorded.reading import entries
from inferdiff.engines.server import assumptions
from inferdiff.engines.server.describing import OTHER, Served
from inferdiff.engines.server.engine import ANY_VOCABULARY
from inferdiff.engines.server.plugin import Server
from inferdiff.models import facts
from inferdiff.models.kinds import Name

DESCRIBED: dict[str, Any] = {"kind": str, "release": str, "vocabulary": int, "hidden": int, "bits": int | float}
DESCRIBED |= {"dtype": str, "float8_cache": bool}
"""What a file keeps of its server, as far as the noise floor depends on it."""


class Recorded(Server):
    name, title = "recorded", "The recorded engine"
    install = "checked from a file: inferdiff compare MODEL SCORES.jsonl"
    formats = ("scores",)
    offers = capabilities("weights recorded")
    script = ""

    def owns(self, name: Name) -> bool:
        return name.start is not None and name.path.suffix.lower() in (".jsonl", ".ndjson")

    def check_options(self, options: Options) -> None:
        if self.name in options.engines and not any(self.owns(Name(model)) for model in options.models):
            raise UsageError("--engine recorded needs a file of scores: inferdiff compare MODEL SCORES.jsonl")

    def pair(self, model: str, options: Options) -> Pairing:
        if options.reference is None:
            raise UsageError(f"Recorded scores need their model: inferdiff compare MODEL {model}")
        if options.python:
            raise UsageError("--python chooses the interpreter of an engine, and recorded scores need none.")
        where, first = next(entries(user_path(model)), (model, {}))
        said = first.get("server") if isinstance(first.get("server"), dict) else {}
        known = {name: said[name] for name in DESCRIBED if said and said.get(name) is not None}
        wrong = [name for name, value in known.items() if not isinstance(value, DESCRIBED[name])]
        if wrong or known.get("dtype", DTYPES[0]) not in DTYPES:
            raise UsageError(f"{where} has a damaged field: server.{[*wrong, 'dtype'][0]}.")
        file = Recorded()
        file.served, file._options = replace(Served(model, "", "", OTHER), **known), options
        computed = assumptions.computed_in(file.served, options)
        return Pairing(model, file, tuple(options.dtypes) or (computed,), self.offers, ())

    def load_engine(self, load: Load) -> Engine:
        about, known = (self.served, load.artifact, load.options), load.artifact.facts()
        size, context = (known[name].value if name in known else None for name in (facts.VOCABULARY, facts.CONTEXT))
        info = EngineInfo("", size or ANY_VOCABULARY, context, False, (), caveat=assumptions.assumptions(*about))
        return cast(Engine, RecordedEngine(user_path(self.served.name), assumptions.precision_of(*about), info))
