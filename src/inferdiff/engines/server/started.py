"""An engine that is a server which inferdiff starts itself, checks and stops."""

from __future__ import annotations

import copy
import functools
import os
import shlex
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from inferdiff.core.errors import UsageError
from inferdiff.core.interfaces import Engine
from inferdiff.core.options import Options
from inferdiff.engines.plugin import EnginePlugin, Load, Pairing, Switch
from inferdiff.engines.server.describing import describe
from inferdiff.engines.server.plugin import Server
from inferdiff.engines.server.process import Process, free_port
from inferdiff.engines.server.served import Served
from inferdiff.models.artifact import Artifact, Weights
from inferdiff.models.kinds import Name
from inferdiff.models.urls import KEY_VARIABLE

MODEL = "model"
"""The name under which it serves."""


@dataclass(frozen=True)
class Command:
    words: Sequence[str]
    variables: Mapping[str, str] = field(default_factory=dict)


class Started(Server):
    """A subclass says how its server is run. Each pairing has a copy, which knows its own process."""

    takes_server_args = True
    _switches: Mapping[str, Switch] = {}

    def command(self, load: Load, arguments: Sequence[str], port: int, scratch: Path) -> Command:
        """``arguments`` are the user's."""
        raise NotImplementedError

    def without(self, load: Load, arguments: Sequence[str]) -> Mapping[str, Sequence[str]]:
        """For each feature that is on, the arguments under which it is off."""
        raise NotImplementedError

    def check_arguments(self, arguments: Sequence[str]) -> None:
        raise NotImplementedError

    def prepare(self, load: Load, command: Command, scratch: Path) -> None:
        """What is to do once it runs for the first time."""

    def known(self, served: Served, load: Load, arguments: Sequence[str]) -> Served:
        """With what only the one who started it knows."""
        return served

    def owns(self, name: Name) -> bool:
        return False

    def check_options(self, options: Options) -> None:
        if self.name in options.engines:
            self.check_arguments(_arguments(options))

    def pair(self, model: str, options: Options) -> Pairing:
        dtypes, _, offers = self.variety(model, options)
        return Pairing(model, copy.copy(self), dtypes, offers | self.lora_offer(options), ())

    def sources(self, model: str, reference: str | None) -> tuple[str, str | None]:
        return model, reference

    def check_model(self, artifact: Artifact, reference: str | None) -> None:
        pass

    def load_engine(self, load: Load) -> Engine:
        scratch = Path(load.host.exits.enter_context(tempfile.TemporaryDirectory(prefix="inferdiff-")))
        port, arguments = free_port(), _arguments(load.options)
        process = Process(self.title, port, scratch / "log", max(load.options.timeout, 60))
        load.host.exits.callback(process.stop)

        def start(given: Sequence[str]) -> Command:
            command = self.command(load, given, port, scratch)
            inherited = {name: value for name, value in os.environ.items() if name != KEY_VARIABLE}
            process.start(command.words, whole := {**inherited, **command.variables})
            return replace(command, variables=whole)

        self.prepare(load, start(arguments), scratch)
        variants = {**self.without(load, arguments), "": arguments}
        self._switches = {name: functools.partial(start, given) for name, given in variants.items()}
        self.served = self.known(describe(f"{process.url}#{MODEL}", load.options.timeout), load, arguments)
        self._options = replace(load.options, reference=str(load.artifact.path), dtypes=())
        return self._engine(load, None)

    def take_switches(self) -> Mapping[str, Switch]:
        switches, self._switches = self._switches, {}
        return switches

    def held_weights(self, load: Load) -> Weights:
        own = load.artifact is load.original
        return super().held_weights(load) if own else EnginePlugin.held_weights(self, load)


def _arguments(options: Options) -> list[str]:
    try:
        return shlex.split(options.server_args or "")
    except ValueError as error:
        raise UsageError(f"--server-args is not a list of words as a shell would read it: {error}.") from error
