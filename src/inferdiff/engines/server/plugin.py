"""An OpenAI-compatible server as an engine. Its files are taken to be those of its reference."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, cast

from inferdiff.core.errors import UsageError
from inferdiff.core.interfaces import Engine
from inferdiff.core.options import Options
from inferdiff.core.traffic import Traffic
from inferdiff.engines.hosts import Host
from inferdiff.engines.plugin import CHECKPOINT, EnginePlugin, Load, Pairing, capabilities
from inferdiff.engines.server import assumptions
from inferdiff.engines.server.client import Client
from inferdiff.engines.server.describing import describe, with_ids
from inferdiff.engines.server.dialects import dialect_of
from inferdiff.engines.server.engine import ServerEngine
from inferdiff.engines.server.served import Served
from inferdiff.engines.server.text import text_of_server
from inferdiff.engines.server.text_engine import TextEngine
from inferdiff.models.artifact import Artifact, Weights
from inferdiff.models.facts import VOCABULARY, Facts
from inferdiff.models.kinds import Name
from inferdiff.models.text import Text
from inferdiff.models.urls import address_of, is_url

if TYPE_CHECKING:
    from inferdiff.models.files import ModelFiles


class ServedModel(Artifact):
    """A model of which there is nothing but its server."""

    def __init__(self, served: Served, timeout: float) -> None:
        self._served, self._timeout = served, timeout
        self.lacks_reference = assumptions.needs_reference(served)

    def facts(self) -> Facts:
        return assumptions.facts_of(self._served)

    def text(self) -> Text:
        return text_of_server(self._served, self._timeout)


def is_a_baseline(reference: str) -> bool:
    return is_url(reference) or is_a_record(Name(reference))


def is_a_record(name: Name) -> bool:
    return name.start is not None and name.path.suffix.lower() in (".jsonl", ".ndjson")


class Server(EnginePlugin):
    name, title, module = "server", "The server", "urllib3"
    install = "checked by URL: inferdiff compare MODEL http://HOST:PORT"
    formats: tuple[str, ...] = ("url",)
    offers = capabilities("weights requests serving conversation prefix_reuse chat sampling")
    script = "inferdiff.engines.server.script"
    is_local, is_a_server = False, True
    served: Served
    """What the server says of itself. Only the plug-in of a pairing has asked."""
    baseline: str | None = None
    """Another server or a file of scores that stands in for a reference."""
    _options: Options
    _client: Client | None = None

    def owns(self, name: Name) -> bool:
        return is_url(name.text)

    def check_options(self, options: Options) -> None:
        named = options.served_model and "served-model" not in options.from_settings
        if (named or self.name in options.engines) and not any(map(is_url, options.models)):
            flag = "--engine server" if self.name in options.engines else "--served-model"
            raise UsageError(f"{flag} needs the URL of a running server: inferdiff compare MODEL http://HOST:PORT")

    def check_reference(self, reference: str, its_owner: EnginePlugin) -> None:
        if its_owner.formats[0] not in (CHECKPOINT, "gguf", "packed", "quantized", "url", "scores"):
            raise UsageError(
                "A server's reference is a transformers model, the GGUF file or quantized checkpoint that it serves, "
                "another server, or recorded scores."
            )

    def pair(self, model: str, options: Options) -> Pairing:
        """The model's name becomes a part of the URL, so that results tell a server's models apart, and replay."""
        if options.python:
            raise UsageError("--python chooses the interpreter of an engine, and a server runs on its own.")
        if options.served_model and address_of(model).model is None:
            model = f"{model.removesuffix('#')}#{options.served_model}"
        server, offers = Server(), self.offers
        if options.reference is None:
            offers |= {"own_scores"}
        elif is_a_baseline(options.reference):
            server.baseline, offers = options.reference, capabilities("weights baseline")
            options = replace(options, reference=None)
        server.served, server._options = (with_ids if server.baseline else describe)(model, options.timeout), options
        computed = assumptions.computed_in(server.served, options)
        if server.served.without_ids:
            offers &= capabilities("weights chat sampling" + " requests serving" * server.served.scores_text)
        elif dialect_of(server.served).traits.scores_prompts:
            offers |= capabilities("one_pass" + " prompt_ranks" * (not server.baseline))
        offers |= capabilities("lora" * bool(options.lora and options.reference and not server.served.without_ids))
        # int8 among the dtypes stands for a cache of 8 bits.
        return Pairing(model, server, tuple(options.dtypes) or (computed,), offers, ())

    def open(self, name: Name, find: Callable[[str], ModelFiles]) -> Artifact:
        return ServedModel(self.served, self._options.timeout)

    def sources(self, model: str, reference: str | None) -> tuple[str, str | None]:
        return model if self.baseline else reference or model, None

    def check_model(self, artifact: Artifact, reference: str | None) -> None:
        if reference is not None and not self.baseline:
            assumptions.require_same_model(self.served, reference, artifact.facts(), artifact)

    def release(self, host: Host, options: Options) -> str | None:
        return f"{self.served.kind} {self.served.release}" if self.served.release else None

    def load_engine(self, load: Load) -> Engine:
        return self._engine(load, assumptions.assumptions(self.served, load.artifact, self._options))

    def _engine(self, load: Load, caveat: str | None) -> Engine:
        size, kind = load.artifact.facts().get(VOCABULARY), TextEngine if self.served.without_ids else ServerEngine
        if self.served.without_ids:
            caveat = f"{caveat or ''} The server takes only text, so a difference may come from its tokenizer.".lstrip()
        precision = assumptions.precision_of(self.served, load.artifact, self._options)
        engine = kind(self.served, load.options.timeout, precision, size.value if size else None, caveat)
        engine.completions.read_spec = functools.cache((load.original or load.artifact).chat_spec)
        self._client = engine.client
        return cast(Engine, engine)

    def served_by(self) -> tuple[str, str] | None:
        known = dialect_of(self.served).engine if self.name == Server.name else None
        return (known, self.served.release) if known else None

    def server_context(self) -> int | None:
        return self.served.context if "served" in vars(self) else None

    def take_sent(self) -> Traffic | None:
        if not self._client:
            return None
        sent, self._client.sent = self._client.sent, []
        return sum(sent, Traffic())

    def note_reported(self, tags: Iterable[str]) -> None:
        if self._client:
            self._client.reported.update(tags)

    def reference_dtype(self, dtype: str, artifact: Artifact) -> str:
        return assumptions.precision_of(self.served, artifact, self._options).weights

    def held_weights(self, load: Load) -> Weights:
        if not (load.original and assumptions.runs_ggml(self.served, load.artifact)):
            return super().held_weights(load)
        from inferdiff.models import weights

        rounded = weights.held_weights(load.original.folder, assumptions.computed_in(self.served, load.options))
        return (each for each in rounded if each[1].ndim > 1)  # a GGUF file keeps its vectors in float32
