"""A server that inferdiff starts itself, checks and stops."""

from __future__ import annotations

import contextlib
import copy
import functools
import shlex
import tempfile
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self, cast

from inferdiff.core.errors import UsageError
from inferdiff.core.interfaces import Engine
from inferdiff.core.options import Options
from inferdiff.engines.commands import Commands
from inferdiff.engines.mixins import StartsServer
from inferdiff.engines.plugin import Load
from inferdiff.engines.server.command_files import states_of_its_files
from inferdiff.engines.server.engine import ServerEngine
from inferdiff.engines.server.launcher import Launcher
from inferdiff.engines.server.plugin import OverHttp
from inferdiff.engines.server.programs.base import Program
from inferdiff.engines.server.served import Served
from inferdiff.inputs.effort import longest_in_a_plain_run

MODEL = "model"
"""The name under which an engine's own server serves its model."""


class Started(OverHttp, StartsServer):
    """The base for a plug-in that runs a server program. Each pairing has a copy, which knows its own process."""

    program: Program
    launcher: Launcher
    after_another_start = "the program or a file of its command has changed"
    _exits: contextlib.ExitStack | None = None

    def stop(self) -> None:
        if self._exits:
            self._exits.close()
        self.commands = None

    def start_mark(self) -> object:
        """Each run starts it anew. It is the same server while its command, its variables and their files are."""
        assert self.commands
        return self.commands.typed.shown, states_of_its_files(self.commands.typed)

    def _open_launcher(self, options: Options) -> Path:
        """Make the launcher, and return a folder that lasts until the server is stopped."""
        self._exits = contextlib.ExitStack()
        scratch = Path(self._exits.enter_context(tempfile.TemporaryDirectory(prefix="inferdiff-")))
        self.launcher = Launcher(self.program, scratch, options.timeout, longest_in_a_plain_run(options.profile))
        self._exits.callback(self.launcher.stop)
        return scratch

    def _connect(self, load: Load, caveat: str | None) -> Engine:
        engine = super()._connect(load, caveat)
        self.launcher.restarted = cast(ServerEngine, engine).reconnect
        return engine


class EnginesServer(Started):
    """The server of ``--engine NAME``. A subclass writes its command for each model and dtype."""

    @abstractmethod
    def check_arguments(self, arguments: Sequence[str]) -> None:
        """Refuse what is wrong with the words of ``--server-args``."""

    @abstractmethod
    def command(self, load: Load, arguments: Sequence[str]) -> Sequence[str]:
        """The words of its command, with any variables first. ``arguments`` are the user's."""

    def variables(self, load: Load, scratch: Path) -> Mapping[str, str]:
        """Further variables, which belong to this run and do not change what the server computes."""
        return {}

    def prepare(self, load: Load, scratch: Path, environment: Mapping[str, str]) -> None:
        """Do what is needed once the server runs for the first time, such as importing the model."""

    def known(self, served: Served, load: Load) -> Served:
        """The server's account of itself, completed with what only the plug-in knows."""
        return served

    def check_options(self, options: Options) -> None:
        if self.name in options.engines:
            self.check_arguments(_arguments(options))

    def for_model(self, model: str, options: Options) -> Self:
        return copy.copy(self)

    def load_engine(self, load: Load) -> Engine:
        scratch = self._open_launcher(load.options)
        load.host.exits.callback(self.stop)
        self.launcher.served_name = MODEL
        self.launcher.variables = self.variables(load, scratch)
        self.launcher.prepare = functools.partial(self.prepare, load, scratch)
        launch = self.program.read(self.command(load, _arguments(load.options)))
        assert launch is not None
        self.commands = Commands(self.launcher, launch)
        self.commands.leave_out(self.program.without_unmodelled_samplers(self.commands.base))
        self.commands.resume()
        self.served = self.known(self.launcher.served, load)
        self._options = replace(load.options, reference=str(load.artifact.path), dtypes=())
        return self._connect(load, None)

    def served_by(self) -> tuple[str, str] | None:
        """Its results already carry the engine's own name."""
        return None

    def server_context(self) -> int | None:
        """It starts only when a check needs it."""
        return None


def _arguments(options: Options) -> list[str]:
    try:
        return shlex.split(options.server_args or "")
    except ValueError as error:
        raise UsageError(f"--server-args is not a list of words as a shell would read it: {error}.") from error
