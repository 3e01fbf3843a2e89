"""An engine that is a server which inferdiff starts itself, checks and stops."""

from __future__ import annotations

import copy
import functools
import os
import shlex
import tempfile
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from inferdiff.core.errors import UsageError
from inferdiff.core.interfaces import Engine
from inferdiff.core.options import Options
from inferdiff.engines.mixins import Restart, StartsServer
from inferdiff.engines.plugin import Load
from inferdiff.engines.server.describing import describe
from inferdiff.engines.server.plugin import OverHttp
from inferdiff.engines.server.process import Process, free_port
from inferdiff.engines.server.served import Served
from inferdiff.models.urls import KEY_VARIABLE

MODEL = "model"
"""The name under which a started server serves its model."""


@dataclass(frozen=True)
class Command:
    words: Sequence[str]
    variables: Mapping[str, str] = field(default_factory=dict)


class Started(OverHttp, StartsServer):
    """A subclass says how its server is run. Each pairing has a copy, which knows its own process."""

    launched: Command | None = None
    """What started the server with the user's arguments, without the variables that it inherits."""
    _switches: Mapping[str, Restart] = {}

    @abstractmethod
    def check_arguments(self, arguments: Sequence[str]) -> None:
        """Refuse what is wrong with the words of ``--server-args``."""

    @abstractmethod
    def command(self, load: Load, arguments: Sequence[str], port: int, scratch: Path) -> Command:
        """What starts the server on this port. ``arguments`` are the user's."""

    @abstractmethod
    def without_features(self, load: Load, arguments: Sequence[str]) -> Mapping[str, Sequence[str]]:
        """For each feature that is on, the arguments under which it is off."""

    def prepare(self, load: Load, command: Command, scratch: Path) -> None:
        """Do what is needed once the server runs for the first time, such as importing the model."""

    def known(self, served: Served, load: Load, arguments: Sequence[str]) -> Served:
        """The server's account of itself, completed with what only its command line tells."""
        return served

    def check_options(self, options: Options) -> None:
        if self.name in options.engines:
            self.check_arguments(_arguments(options))

    def for_model(self, model: str, options: Options) -> Self:
        return copy.copy(self)

    def load_engine(self, load: Load) -> Engine:
        scratch = Path(load.host.exits.enter_context(tempfile.TemporaryDirectory(prefix="inferdiff-")))
        port = free_port()
        users_arguments = _arguments(load.options)
        process = Process(self.title, port, scratch / "log", max(load.options.timeout, 60))
        load.host.exits.callback(process.stop)

        def start(arguments: Sequence[str]) -> Command:
            command = self.command(load, arguments, port, scratch)
            inherited = {name: value for name, value in os.environ.items() if name != KEY_VARIABLE}
            variables = {**inherited, **command.variables}
            process.start(command.words, variables)
            return replace(command, variables=variables)

        self.launched = self.command(load, users_arguments, port, scratch)
        self.prepare(load, start(users_arguments), scratch)
        variants = {**self.without_features(load, users_arguments), "": users_arguments}
        self._switches = {feature: functools.partial(start, arguments) for feature, arguments in variants.items()}
        described = describe(f"{process.url}#{MODEL}", load.options.timeout)
        self.served = self.known(described, load, users_arguments)
        self._options = replace(load.options, reference=str(load.artifact.path), dtypes=())
        return self._connect(load, None)

    def served_by(self) -> tuple[str, str] | None:
        """Its results already carry the engine's own name."""
        return None

    def server_context(self) -> int | None:
        """It starts only when a check needs it."""
        return None

    def take_switches(self) -> Mapping[str, Restart]:
        switches = self._switches
        self._switches = {}
        return switches

    def _converts(self, load: Load) -> bool:
        return load.artifact is load.original and super()._converts(load)


def _arguments(options: Options) -> list[str]:
    try:
        return shlex.split(options.server_args or "")
    except ValueError as error:
        raise UsageError(f"--server-args is not a list of words as a shell would read it: {error}.") from error
