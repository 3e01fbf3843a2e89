"""A server that inferdiff starts from the user's own command: ``inferdiff check -- COMMAND``."""

from __future__ import annotations

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from inferdiff.core.errors import DidNotStart, UsageError
from inferdiff.core.interfaces import Engine
from inferdiff.core.launch import Launch
from inferdiff.core.options import AGAINST_ENGINE, AGAINST_ITSELF, AGAINST_MODEL, Options
from inferdiff.engines.capabilities import capabilities
from inferdiff.engines.commands import Commands
from inferdiff.engines.mixins import TakesCommands
from inferdiff.engines.plugin import Load, Support
from inferdiff.engines.server import assumptions
from inferdiff.engines.server.plugin import Server
from inferdiff.engines.server.references import files_of_the_reference, launch_of, with_the_command
from inferdiff.engines.server.started import Started
from inferdiff.models.artifact import Artifact
from inferdiff.models.kinds import Name


class TypedCommand(Started, Server, TakesCommands):
    """It starts the server when the run is planned, and from then on treats it as one that is named by its URL."""

    _run_options: Options

    def completed(self, options: Options) -> Options:
        return with_the_command(options)

    def reference_files(self, options: Options) -> str:
        return files_of_the_reference(options)

    def for_model(self, model: str, options: Options) -> Self:
        plugin = copy.copy(self)
        plugin._run_options = options
        plugin.program, launch = launch_of(options)
        reference = self.reference_files(options) if options.against == AGAINST_MODEL else None
        plugin._options = replace(options, reference=reference)
        plugin._open_launcher(options)
        try:
            plugin._start(model, launch, options)
        except BaseException:
            plugin.stop()
            raise
        return plugin

    def _start(self, model: str, launch: Launch, options: Options) -> None:
        self.launcher.served_name = options.served_model
        self.commands = Commands(self.launcher, launch)
        try:
            self.commands.resume()
        except DidNotStart as failure:
            raise UsageError(str(failure)) from None
        served = replace(self.launcher.served, name=model)
        self.commands.leave_out(self.program.without_unmodelled_samplers(self.commands.base))
        if options.against != AGAINST_ITSELF:
            self.commands.set_losses_aside()
        if self.commands.set_aside:
            lossless = replace(served, quantization=None, float8_cache=False, coarse_cache=None)
            served = self.program.known(lossless, self.commands.tested)
        self.served = served

    def full_name(self, model: str, options: Options) -> str:
        return model

    def owns(self, name: Name) -> bool:
        """Without a reference model, there is nothing of the model but its server."""
        return self._options.reference is None

    def files_for(self, model: str, reference: str | None) -> str:
        return self._options.reference or model

    def original_for(self, model: str) -> str | None:
        return model if self._options.reference not in (None, model) else None

    def check_files(self, artifact: Artifact, reference: str | None) -> None:
        super().check_files(artifact, self._options.reference)

    def support_for(self, model: str, options: Options) -> Support:
        support = super().support_for(model, self._options)
        offers = support.offers
        assert self.commands
        if options.against == AGAINST_ENGINE:
            offers |= capabilities("restarts plain_run")
        if self.commands.set_aside:
            offers |= capabilities("restarts lossy_flags")
        if self.commands.base.shifts_its_context:
            offers |= capabilities("restarts context_shift")
        return replace(support, offers=offers)

    def load_engine(self, load: Load) -> Engine:
        is_assumed = self._options.reference and not self.served.dtype and not self.served.bits
        return self._connect(
            load, assumptions.assumptions(self.served, load.artifact, self._options) if is_assumed else None
        )

    def stored(self) -> dict[str, Any]:
        assert self.commands
        options = self._run_options
        flags = [
            {"name": setting.name, "typed": str(setting), "role": str(setting.role), "use": str(setting.use)}
            for setting in self.commands.typed.settings
        ]
        return {
            "command": self.commands.typed.shown,
            "flags": flags,
            "context": self.served.context,
            "accepted_flags": options.accepted_flags,
            "served_model": options.served_model,
            "folder": str(Path.cwd()),
            "budget": dict(options.budget),
            "windows": options.windows,
            "texts": [str(path.absolute()) for path in options.texts],
            "against": options.against,
            "against_because": options.against_because,
        }
