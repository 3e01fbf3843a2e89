"""An OpenAI-compatible server as an engine, and what it shares with started servers and with recorded scores."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Self, cast

from inferdiff.core.errors import UsageError
from inferdiff.core.interfaces import Engine
from inferdiff.core.options import Options
from inferdiff.core.traffic import Traffic
from inferdiff.engines.capabilities import capabilities, soak_if_asked
from inferdiff.engines.hosts import Host
from inferdiff.engines.mixins import Find, HasNoFiles, RunsElsewhere, Serves
from inferdiff.engines.plugin import CHECKPOINT, EnginePlugin, Load, Support
from inferdiff.engines.server import assumptions
from inferdiff.engines.server.client import Client
from inferdiff.engines.server.describing import describe, with_ids
from inferdiff.engines.server.dialects import dialect_of
from inferdiff.engines.server.engine import ServerEngine
from inferdiff.engines.server.served import Served
from inferdiff.engines.server.spelling import spelled_texts
from inferdiff.engines.server.text import text_of_server
from inferdiff.engines.server.text_engine import PieceEngine, TextEngine
from inferdiff.models.artifact import Artifact
from inferdiff.models.facts import VOCABULARY, Facts
from inferdiff.models.kinds import Name
from inferdiff.models.text import Text, has_tokenizer
from inferdiff.models.urls import address_of, is_url
from inferdiff.models.weight_source import WeightSource


class ServedModel(Artifact):
    """A model of which there is nothing but its server."""

    def __init__(self, served: Served, options: Options) -> None:
        self._served = served
        self._timeout = options.timeout
        self.lacks_reference = assumptions.needs_reference(served, options)

    def facts(self) -> Facts:
        return assumptions.facts_of(self._served)

    def text(self) -> Text:
        return text_of_server(self._served, self._timeout)


def is_a_baseline(reference: str) -> bool:
    """Whether the reference is another server or a file of scores, and not a model."""
    name = Name(reference)
    is_a_file_of_scores = name.start is not None and name.path.suffix.lower() in (".jsonl", ".ndjson")
    return is_url(reference) or is_a_file_of_scores


class JudgedAsServed(RunsElsewhere):
    """The base for scores that come from a server. The floor follows from what the server says of itself."""

    served: Served
    """What the server says of itself. Only the plug-in of a pairing has asked."""
    _options: Options

    def release(self, host: Host, options: Options) -> str | None:
        return f"{self.served.kind} {self.served.release}" if self.served.release else None

    def reference_dtype(self, dtype: str, artifact: Artifact) -> str:
        return assumptions.precision_of(self.served, artifact, self._options).weights

    def reference_weights(self, load: Load) -> WeightSource:
        """A server that runs ggml has converted the checkpoint, and has rounded its matrices in doing so."""
        if not (load.original and self._converts(load)):
            return super().reference_weights(load)
        from inferdiff.models.rounding import Rounded

        floats = assumptions.computed_in(self.served, load.options)
        # A GGUF file keeps its vectors in float32.
        return Rounded(load.original.folder.absolute(), floats, lambda name, like: like.ndim > 1)

    def _converts(self, load: Load) -> bool:
        return load.artifact is load.original and assumptions.runs_ggml(self.served, load.artifact)


class RunsItsReference(JudgedAsServed, HasNoFiles):
    """The base for a server that someone else has started. Its files are taken to be those of its reference."""

    module = "urllib3"
    baseline: str | None = None
    """Another server or a file of scores that stands in for a reference."""

    def open(self, name: Name, find: Find) -> Artifact:
        return ServedModel(self.served, self._options)

    def check_reference(self, reference: str, its_owner: EnginePlugin) -> None:
        if its_owner.formats[0] not in (CHECKPOINT, "gguf", "packed", "quantized", "url", "scores"):
            raise UsageError(
                "A server's reference is a transformers model, the GGUF file or quantized checkpoint that it serves, "
                "another server, or recorded scores."
            )

    def files_for(self, model: str, reference: str | None) -> str:
        return reference if reference and not self.baseline else model

    def check_files(self, artifact: Artifact, reference: str | None) -> None:
        if reference is not None and not self.baseline:
            assumptions.require_same_model(self.served, reference, artifact.facts(), artifact)

    def _dtypes(self) -> tuple[str, ...]:
        """The one dtype of its pairing. An int8 that the user names stands for a cache of 8 bits."""
        computed = assumptions.computed_in(self.served, self._options)  # this also refuses a wrong --dtype
        return tuple(self._options.dtypes) or (computed,)


class OverHttp(JudgedAsServed, Serves):
    """The base for a live server. It keeps the engine's client, which counts the traffic."""

    script = "inferdiff.engines.server.script"
    _client: Client | None = None

    def take_sent(self) -> Traffic | None:
        if not self._client:
            return None
        sent = self._client.sent
        self._client.sent = []
        return sum(sent, Traffic())

    def note_reported(self, tags: Iterable[str]) -> None:
        if self._client:
            self._client.reported.update(tags)

    def account(self) -> object:
        return replace(self.served, name="", root="", first_failure=None)

    def start_mark(self) -> object | None:
        assert self._client
        return dialect_of(self.served).start_mark(self._client, self.served)

    def spells_the_key(self, result: Any, text: Text) -> bool:
        client = self._client
        return (
            client is not None and client.has_a_key and any(map(client.key.is_mostly_in, spelled_texts(result, text)))
        )

    def _connect(self, load: Load, caveat: str | None) -> Engine:
        """The engine that sends requests to ``self.served``."""
        engine_class = ServerEngine
        if self.served.without_ids and load.artifact.lacks_reference:
            engine_class = PieceEngine
        elif self.served.without_ids:
            engine_class = TextEngine
            caveat = f"{caveat or ''} The server takes only text, so a difference may come from its tokenizer.".lstrip()
        vocabulary = load.artifact.facts().get(VOCABULARY)
        size = vocabulary.value if vocabulary else None
        precision = assumptions.precision_of(self.served, load.artifact, self._options)
        engine = engine_class(self.served, load.options.timeout, precision, size, caveat)
        with_the_tokenizer = load.original if load.original and has_tokenizer(load.original.folder) else load.artifact
        engine.completions.read_spec = functools.cache(with_the_tokenizer.chat_spec)
        self._client = engine.client
        return cast(Engine, engine)


class Server(OverHttp, RunsItsReference):
    """A server that is named by its URL."""

    name = "server"
    title = "The server"
    install = "checked by URL: inferdiff compare MODEL http://HOST:PORT"
    formats = ("url",)
    offers = capabilities("weights requests serving conversation prefix_reuse chat sampling")

    def owns(self, name: Name) -> bool:
        return is_url(name.text)

    def check_options(self, options: Options) -> None:
        names_a_model = options.served_model and "served-model" not in options.from_settings
        has_a_server = options.command or any(is_url(model) or Name(model).is_a_recording for model in options.models)
        if (names_a_model or self.name in options.engines) and not has_a_server:
            flag = "--engine server" if self.name in options.engines else "--served-model"
            raise UsageError(f"{flag} needs the URL of a running server: inferdiff compare MODEL http://HOST:PORT")

    def full_name(self, model: str, options: Options) -> str:
        """The model's name becomes a part of the URL, so that results tell a server's models apart, and replay."""
        if options.served_model and address_of(model).model is None:
            return f"{model.removesuffix('#')}#{options.served_model}"
        return model

    def for_model(self, model: str, options: Options) -> Self:
        if options.python:
            raise UsageError("--python chooses the interpreter of an engine, and a server runs on its own.")
        server = copy.copy(self)
        if options.reference is not None and is_a_baseline(options.reference):
            server.baseline = options.reference
            server._options = replace(options, reference=None)
            server.served = with_ids(model, options.timeout)
        else:
            server._options = options
            server.served = describe(model, options.timeout)
        return server

    def support_for(self, model: str, options: Options) -> Support:
        dtypes = self._dtypes()
        offers = capabilities("weights baseline") if self.baseline else self.offers
        offers |= soak_if_asked(options)
        if options.reference is None:
            offers |= {"own_scores"}
        if self.served.without_ids:
            with_text_alone = capabilities("weights chat sampling")
            if self.served.scores_text:
                with_text_alone |= {"requests", "serving", "own_scores", "soak"}
            return Support(dtypes, offers & with_text_alone)
        if dialect_of(self.served).traits.scores_prompts:
            offers |= {"one_pass"} if self.baseline else {"one_pass", "prompt_ranks"}
        if options.lora and options.reference and not self.baseline:
            offers |= {"lora"}
        return Support(dtypes, offers)

    def load_engine(self, load: Load) -> Engine:
        return self._connect(load, assumptions.assumptions(self.served, load.artifact, self._options))

    def served_by(self) -> tuple[str, str] | None:
        engine = dialect_of(self.served).engine
        return (engine, self.served.release) if engine else None

    def server_context(self) -> int | None:
        return self.served.context
