"""What the rest of inferdiff knows of every engine. Each folder beside this file has a subclass in its plugin.py.

What only some engines have is in mixins.py. Importing a plug-in is cheap: it imports torch, its engine and its format
only within the methods that need them.
"""

from __future__ import annotations

import importlib.util
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from inferdiff.core.interfaces import Engine, EngineInfo, Reference
from inferdiff.core.options import DTYPES, Options
from inferdiff.engines.hosts import Host
from inferdiff.models import bare_config
from inferdiff.models.artifact import Artifact
from inferdiff.models.kinds import Name
from inferdiff.models.schemes import split_name
from inferdiff.models.weight_source import WeightSource
from inferdiff.worker.client import Worker

if TYPE_CHECKING:
    from inferdiff.models.files import ModelFiles
    from inferdiff.models.lora import Lora

CHECKPOINT = "checkpoint"
"""The format of an unquantized model of transformers, from which all others are made."""
CONVERSION_TIMEOUT = 86_400.0
"""Seconds that converting or quantizing a model may take."""


@dataclass(frozen=True)
class Support:
    """What an engine can do with one model."""

    dtypes: tuple[str, ...]
    offers: frozenset[str]
    quantized: tuple[str, ...] = ()
    """The dtypes in which it is a quantized model."""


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
    """Gives the LoRA adapter that the run checks, if there is one."""


class EnginePlugin(ABC):
    """The base of every plug-in. Each is either ``RunsLocally`` or ``RunsElsewhere``, with any further mixins."""

    name: str
    """As in ``--engine NAME``."""
    aliases: tuple[str, ...] = ()
    title: str
    """Its name in a sentence."""

    module: str
    """What must import for it to run."""
    install: str
    """Tells the user how to get it."""
    packages: tuple[str, ...] = ()
    """What ``inferdiff bisect`` installs for it, its own package first."""
    environment: tuple[tuple[str, str], ...] = ()
    """Defaults for its worker's variables."""
    sample = "tiny:llama"
    """The model that ``inferdiff doctor`` tries."""
    script = ""
    """The package with the templates of its scripts (see ``scripts.py``). Without one, a script replays its finding."""

    formats: tuple[str, ...]
    """The formats that it takes, its own first."""
    offers: frozenset[str]
    """Its capabilities, which capabilities.py explains."""
    dtypes: tuple[str, ...] = DTYPES
    loads_in_any_dtype = False
    """Whether it can load the same files in another dtype, which a diagnosis may try."""
    kernels: tuple[str, ...] = ()
    """Its attention kernels. Some checks run once for each, and so for each kind of cache and of speculative draft."""
    caches: tuple[str, ...] = ()
    drafts: tuple[str, ...] = ()

    def takes(self, owner: EnginePlugin) -> bool:
        """Whether it runs models in the other plug-in's own format."""
        return owner.formats[0] in self.formats

    def runs_as_stored(self, model: str) -> bool:
        """Whether the model's files leave no choice of dtype."""
        _, scheme = split_name(model)
        is_a_file = Name(model).start is not None
        return scheme is not None or is_a_file

    @abstractmethod
    def support_for(self, model: str, options: Options) -> Support:
        """What it can do with this model. Raises ``UsageError`` if it must refuse the model."""

    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.module) is not None

    def default_python(self, device: str) -> str | Path:
        """The interpreter of its worker, unless the user names one."""
        return sys.executable

    def host(self, python: str | None, timeout: float, device: str = "cpu") -> Host:
        """A new worker for it, which starts when it is first used."""
        worker = Worker(python or self.default_python(device), timeout, dict(self.environment))
        return Host(worker, self.title, self.install, chosen=python is not None)

    def release(self, host: Host, options: Options) -> str | None:
        """Its version, unless that is the run's own. Raises ``NotRun`` if it is missing."""
        return host.version(self.module)

    @abstractmethod
    def load_engine(self, load: Load) -> Engine: ...

    def own_reference(self, load: Load, new_host: Callable[[], Host]) -> Reference | None:
        """The reference for a model that transformers cannot run, or ``None`` if transformers is the reference.

        ``new_host`` gives a worker with the default interpreter, whichever the user has named.
        """
        return None

    def reference_dtype(self, dtype: str, artifact: Artifact) -> str:
        """The dtype in which the reference runs beside the engine's ``dtype``."""
        return dtype

    def reference_weights(self, load: Load) -> WeightSource:
        """What the reference computes with: the weights as the engine should hold them."""
        if load.original:
            bare_config.require_agreement(load.original, load.artifact)
        return load.artifact.weights(load.original.folder.absolute() if load.original else None, load.dtype)

    def remark(self, case: Mapping[str, Any], info: EngineInfo) -> tuple[str, str] | None:
        """A tag and its sentence, if a finding's input is of a kind that this engine is known to fail on."""
        return None
