"""What the servers that are written in Python share: argparse's abbreviations, a file of flags, and torch's sockets."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import yaml

from inferdiff.core.errors import UsageError
from inferdiff.core.launch import Launch, Role
from inferdiff.core.sampler import CUTS, PENALTIES, Sampler
from inferdiff.core.secrets import names_a_secret
from inferdiff.engines.server.programs.base import Program

NO_TELEMETRY = "DO_NOT_TRACK=1 HF_HUB_DISABLE_TELEMETRY=1"
_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
WORKERS_ON_LOOPBACK = f"GLOO_SOCKET_IFNAME={_INTERFACE} NCCL_SOCKET_IFNAME={_INTERFACE}"
NEUTRAL_SAMPLER = {name: getattr(Sampler, name) for name in (*CUTS, *PENALTIES)}
"""What a request gets from a server that is told to ignore the model's generation_config.json."""
_CONFIG = "--config"


class ParsedByArgparse(Program):
    """A program that takes any start of a flag's name. A flag whose name starts another's must be in ``flags``."""

    def long_name(self, name: str) -> str:
        if name in self._table or not name.startswith("--") or name == "--":
            return super().long_name(name)
        meant = {long_name: row for spelling, (long_name, row) in self._table.items() if spelling.startswith(name)}
        if len(meant) == 1:
            return next(iter(meant))
        # The program refuses this too, unless its release has only one of them. So it may be a key, or an address.
        for_access = [long_name for long_name, row in meant.items() if row.role == Role.ACCESS]
        return next(iter([*filter(names_a_secret, meant), *for_access]), name)


class TakesAConfig(ParsedByArgparse):
    """A program that reads flags from the YAML file of --config. inferdiff puts those into the command instead."""

    def switched_off(self, flag: str) -> Sequence[str]:
        """The words for a flag that the file sets to false."""
        return ()

    def _parse(self, head: Sequence[str], tail: Sequence[str]) -> Launch:
        launch = super()._parse(head, tail)
        configs = [setting for setting in launch.settings if setting.name == _CONFIG and setting.values]
        if not configs:
            return launch
        if len(configs) > 1:
            raise UsageError(f"{self.title} takes only one {_CONFIG}.")
        [config] = configs
        file, *further_words = config.values
        from_the_file = map(self._setting, self._flags_in(Path(file)))
        typed = Launch((*launch.program, *further_words), tuple(own for own in launch.settings if own != config))
        overridden = {setting.topic for setting in typed.settings}
        if self.model_of(typed):
            overridden.add(self.long_name("--model"))
        settings = [setting for setting in from_the_file if setting.topic not in overridden]
        return Launch(typed.program, (*settings, *typed.settings))

    def _flags_in(self, file: Path) -> Iterator[Sequence[str]]:
        try:
            config = yaml.safe_load(file.read_bytes())
        except OSError as error:
            raise UsageError(f"The launch command's {_CONFIG} {file} cannot be read: {error.strerror}.") from None
        except yaml.YAMLError:
            config = None  # the parser's error would quote a line, which may hold a key
        if not isinstance(config, dict):
            raise UsageError(f"The launch command's {_CONFIG} {file} is no YAML mapping of flags to values.")
        for name, value in config.items():
            flag = f"--{name}"
            if value is True:
                yield [flag]
            elif value is False:
                yield from filter(None, [self.switched_off(flag)])
            elif isinstance(value, dict):
                yield [flag, json.dumps(value, default=str)]
            elif value != []:
                yield [flag, *map(str, value if isinstance(value, list) else [value])]


def refuse_other_machines(launch: Launch, *, uses_ray: bool) -> None:
    """Refuse a command whose workers would listen beyond loopback."""
    if launch.value_of("--nnodes") not in (None, "1") or uses_ray:
        what = "Ray" if uses_ray else "several nodes"
        raise UsageError(
            f"With {what}, the server's workers would listen beyond loopback, so inferdiff does not start it. "
            "Start the server yourself, and run: inferdiff check URL"
        )
