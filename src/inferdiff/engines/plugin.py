"""All that the rest of inferdiff knows of an engine. Each folder beside this file has a subclass in its plugin.py.

Importing a plug-in is cheap: it imports torch, its engine and its format only within the methods that need them.
"""

from __future__ import annotations

import importlib.util
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from inferdiff.core.errors import UsageError
from inferdiff.core.interfaces import Engine, EngineInfo, Reference, Tokenizer
from inferdiff.core.options import DTYPES, Options
from inferdiff.core.traffic import Traffic
from inferdiff.engines.hosts import Host
from inferdiff.models.artifact import Artifact, Weights
from inferdiff.models.kinds import Name
from inferdiff.models.schemes import Scheme, split_name
from inferdiff.models.text import Text
from inferdiff.worker import environments
from inferdiff.worker.client import Worker

if TYPE_CHECKING:
    from inferdiff.models.files import ModelFiles
    from inferdiff.models.lora import Lora

CHECKPOINT = "checkpoint"
"""The format of an unquantized model of transformers, from which all others are made."""
FOLDER_TOKENIZER = "folder_tokenizer"
"""The capability of a candidate whose users read its tokenizer with transformers, since its engine takes only ids."""
TOKENIZING = frozenset(["tokenizer", "auto_tokenizer", FOLDER_TOKENIZER])
Variety = tuple[tuple[str, ...], tuple[str, ...], frozenset[str]]
"""The dtypes of one model, those of them in which it is quantized, and its capabilities."""
Switch = Callable[[], object]
A_DAY = 86_400.0
"""Seconds that quantizing may take."""


@dataclass(frozen=True)
class Pairing:
    """A model in an engine."""

    model: str
    plugin: EnginePlugin
    dtypes: tuple[str, ...]
    offers: frozenset[str]
    quantized: tuple[str, ...]
    """The dtypes in which it is a quantized model."""

    @property
    def engine(self) -> str:
        return self.plugin.name


@dataclass(frozen=True)
class Load:
    """What an engine is to run, and where."""

    artifact: Artifact
    original: ModelFiles | None
    device: str
    dtype: str
    options: Options
    host: Host
    lora: Callable[[], Lora | None] = lambda: None
    """The adapter that the run checks, if it does."""


def capabilities(names: str) -> frozenset[str]:
    return frozenset(names.split())


class EnginePlugin:
    name: str
    title: str
    module: str
    """What must import for it to run, and ``install`` is how to get that."""
    install: str
    aliases: tuple[str, ...] = ()
    formats: tuple[str, ...]
    """The formats that it takes, its own first. With ``CHECKPOINT`` after that, it has ``convert``."""
    offers: frozenset[str]
    """Capabilities. A check that needs another one has no instance for this engine."""
    adapter = ""
    """``module:class`` of its ``Engine``, and ``tokenizer`` of its ``Tokenizer``. They are built in a worker."""
    tokenizer = ""
    script = ""
    """The module with its part of a standalone script. Without one, a finding gets a script that replays it."""
    dtypes: tuple[str, ...] = DTYPES
    kernels: tuple[str, ...] = ()
    caches: tuple[str, ...] = ()
    drafts: tuple[str, ...] = ()
    quantizes: tuple[str, ...] = ()
    """The methods of the schemes that ``quantize`` makes."""
    converts_each_dtype = False
    compares_tensors = True
    """Whether its format can ``compare_tensors``."""
    is_the_original = False
    """Whether it is the library that originals are written for, and that the reference runs on."""
    is_local = True
    """Whether it loads the model in a worker or in the run's own process. A server does not."""
    is_a_server = takes_server_args = False
    has_modules = False
    """Whether it runs a torch model with the modules that the reference has."""
    tries_other_dtypes = False
    """Whether a diagnosis may load the same files in another dtype."""
    environment: tuple[tuple[str, str], ...] = ()
    """Defaults for its worker's variables."""
    recipes: Mapping[str, environments.Recipe] = {}
    """Pinned builds for ``inferdiff worker``: ``NAME`` where it is missing, ``NAME-cuda``, or ``NAME-KERNEL``."""
    packages: tuple[str, ...] = ()
    """What ``inferdiff bisect`` installs for it, its own package first."""
    sample = "tiny:llama"
    """The model that ``inferdiff doctor`` tries."""
    nightly_models: tuple[str, ...] = ()
    """Default models of other engines that the nightly job also runs in this one."""

    # From a name to a pairing

    def owns(self, name: Name) -> bool:
        """Whether the name is of a model in its own format, for which it then is the default engine."""
        return False

    def open(self, name: Name, find: Callable[[str], ModelFiles]) -> Artifact:
        """A model that it owns. ``find`` resolves the name of a checkpoint."""
        raise NotImplementedError

    def takes(self, owner: EnginePlugin) -> bool:
        return owner.formats[0] in self.formats

    def check_options(self, options: Options) -> None:
        """Refuse what is wrong with its own options. Every plug-in is asked, in every run."""

    def check_reference(self, reference: str, its_owner: EnginePlugin) -> None:
        if its_owner.formats[0] != CHECKPOINT:
            said = f"The reference must be an unquantized transformers model; {reference} is for {its_owner.title}."
            raise UsageError(said + " Name the original first." * (self.formats[0] == CHECKPOINT))

    def runs_as_stored(self, model: str) -> bool:
        """Whether the model's files leave no choice of dtype."""
        return bool(split_name(model)[1]) or Name(model).start is not None

    def variety(self, model: str, options: Options) -> Variety:
        scheme, offers = split_name(model)[1], self.offers | {"converted"}
        return ((scheme.name,), (scheme.name,), offers) if scheme else (self.dtypes, (), offers)

    def pair(self, model: str, options: Options) -> Pairing:
        dtypes, quantized, offers = self.variety(model, options)
        if options.reference is not None and "tokenizer" not in offers:
            offers |= self.folder_offers(Name(model))
        if options.reference is not None and self.compares_tensors:
            offers |= {"own_weights"}
        if self.has_modules and not model.startswith("tiny:") and not split_name(model)[1]:
            offers |= {"ties"}
        if options.reference is not None and options.lora and not quantized:
            offers = offers - {"lora"} | {"merged"}  # the candidate is to hold the adapter in its weights
        if any(re.match(r"tiny:(?!(bpe|chat)\b)", name) for name in (model, options.reference or "")):
            offers -= TOKENIZING  # their tokenizer is only a stand-in
        if options.prompts or options.texts or options.replay is not None:
            offers |= {"own_texts"}
        if options.parallel or options.replay is not None:
            offers |= {"parallel_text"}
        chosen = tuple(dtype for dtype in dtypes if not options.dtypes or dtype in options.dtypes)
        return Pairing(model, self, chosen, offers | {"quantized", "requests"}, quantized)

    def folder_offers(self, name: Name) -> frozenset[str]:
        """What is compared of the tokenizer in a candidate's folder, for an engine that has none of its own."""
        return capabilities(f"{FOLDER_TOKENIZER} tokenizer chat_template hidden_tokens")

    def lora_offer(self, options: Options) -> frozenset[str]:
        """For an engine that can load an adapter. Without one of the user's, only the suite's name asks for it."""
        return capabilities("lora" * bool(options.lora or options.names("lora")))

    # From a pairing to an artifact

    def sources(self, model: str, reference: str | None) -> tuple[str, str | None]:
        """The names of the files that it runs, and of their original."""
        return model, reference

    def check_model(self, artifact: Artifact, reference: str | None) -> None:
        """Refuse files that cannot be what it runs."""

    @property
    def converts(self) -> bool:
        return CHECKPOINT in self.formats[1:]

    def convert(self, files: ModelFiles, dtype: str) -> Artifact:
        raise NotImplementedError

    def quantize(self, files: ModelFiles, scheme: Scheme, device: str, python: str | None) -> Artifact:
        """With the real library, once: the result is kept in the cache."""
        raise NotImplementedError

    # From an artifact to the two sides

    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.module) is not None

    def host(self, python: str | None, timeout: float, device: str = "cpu") -> Host:
        """Where it is not installed, a pinned build that has been set up stands in, the best for the device first."""
        names = [name for name in (self.name, f"{self.name}-cuda") if name in self.recipes]
        names = [] if python or not names or self.is_installed() else names[:: 1 if device == "cpu" else -1]
        pinned = next(filter(None, (environments.existing(name, self.recipes[name]) for name in names)), None)
        worker = Worker(python or pinned or sys.executable, timeout, dict(self.environment))
        return Host(worker, self.title, self.install, chosen=python is not None)

    def release(self, host: Host, options: Options) -> str | None:
        """Its version, unless that is the run's own. Raises ``NotRun`` if it is missing."""
        return host.version(self.module)

    def load_engine(self, load: Load) -> Engine:
        engine: Engine = load.host.build(self.adapter, load.artifact.path.absolute(), load.device, load.dtype)
        return engine

    def load_tokenizer(self, load: Load) -> Tokenizer:
        tokenizer: Tokenizer = load.host.build(self.tokenizer, load.artifact.path.absolute())
        return tokenizer

    def text_before_loading(self, artifact: Artifact) -> Text:
        """The text of a model without an original, unless ``own_text`` is going to give it."""
        return artifact.text()

    def own_text(self, artifact: Artifact, tokenizer: Callable[[], Tokenizer]) -> Text | None:
        """The text of a model without an original, if only the engine can read it."""
        return None

    def own_reference(self, load: Load, new_host: Callable[[], Host]) -> Reference | None:
        """A reference for a model that transformers cannot run."""
        return None

    def reference_dtype(self, dtype: str, artifact: Artifact) -> str:
        return dtype

    def size_dtype(self, dtype: str) -> str:
        """What decides the memory of its weights."""
        return dtype

    def held_weights(self, load: Load) -> Weights:
        """What the reference takes in place of the original's weights."""
        return load.artifact.held_weights(load.original.folder, load.dtype) if load.original else ()

    def remark(self, case: Mapping[str, Any], info: EngineInfo) -> tuple[str, str] | None:
        """A tag and its sentence, where a finding's input is of a kind that this engine is known to fail on."""
        return None

    def served_by(self) -> tuple[str, str] | None:
        """The engine behind a URL and its release, so that its known issues apply."""
        return None

    def server_context(self) -> int | None:
        return None

    def take_sent(self) -> Traffic | None:
        """What its server was sent since the last call."""
        return None

    def note_reported(self, tags: Iterable[str]) -> None:
        """A finding with these tags is among the results. Later checks may go on past the same fault."""

    def take_switches(self) -> Mapping[str, Switch]:
        """Each starts the engine anew without one feature, and the last with all. That is slow, so they come once."""
        return {}

    # The nightly job

    @property
    def kernel_builds(self) -> dict[str, str]:
        """The kernels that only a pinned build may have, each with that build."""
        return {kernel: name for kernel in self.kernels if (name := f"{self.name}-{kernel}") in self.recipes}

    def stand_ins(self, device: str) -> list[tuple[str, str | None]]:
        """Where it is not installed: the device and pinned build of each of its parts."""
        return [(device, None)]

    def nightly_variables(self, python: str, device: str) -> dict[str, str]:
        return {}
