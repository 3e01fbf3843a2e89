"""The start of a run, before anything that is slow to import or likely to fail."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from inferdiff.core.errors import UsageError
from inferdiff.core.options import Options
from inferdiff.core.paths import user_path
from inferdiff.core.words import printable
from inferdiff.models.json_files import read_config
from inferdiff.models.urls import is_url
from inferdiff.report.folder import make_way
from inferdiff.settings.flags import from_flags, path_name
from inferdiff.settings.pyproject import out_of_the_settings


def options_at_start(parsed: argparse.Namespace) -> Options:
    """From here on, the output folder holds no verdict but this run's."""
    try:
        options = from_flags(parsed)
    except UsageError:
        _make_way(parsed.inferdiff_out or out_of_the_settings() or Options.out)
        raise
    _make_way(options.out)
    return options


def after_a_refused_command(arguments: Sequence[str], flag: str = "--out") -> None:
    """The command line of a run could not be parsed. The run before it must not pass for this one."""
    with contextlib.suppress(UsageError):  # the refusal says more
        _make_way(path_given(arguments, flag) or out_of_the_settings() or Options.out)


def path_given(arguments: Sequence[str], flag: str) -> Path | None:
    """The path that follows a flag, whatever is wrong with the other arguments."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument(flag, dest="path", type=path_name)
    try:
        path: Path | None = parser.parse_known_args(arguments)[0].path
    except argparse.ArgumentError:
        return None
    return path


def _make_way(out: Path) -> None:
    if moved := make_way(out):
        print(f"inferdiff: {printable(moved)}", file=sys.stderr)


def with_the_base(options: Options) -> Options:
    """The folder of a LoRA adapter, as the model, stands for its base with that adapter."""
    folder = user_path(options.models[0])
    if options.reference or options.lora or options.command or os.path.exists(folder / "config.json"):  # noqa: PTH110 (never raises)
        return options
    if not os.path.isfile(file := folder / "adapter_config.json"):  # noqa: PTH113 (likewise)
        return options
    base = read_config(file).get("base_model_name_or_path")
    is_a_model = isinstance(base, str) and base and not is_url(base)  # a file must not choose a server to call
    return replace(options, models=[str(base)], lora=folder) if is_a_model else options
