"""The start of a run, before anything that is slow to import or likely to fail."""

from __future__ import annotations

import argparse
import os
import sys
from dataclasses import replace
from pathlib import Path

from inferdiff.core.errors import UsageError
from inferdiff.core.options import Options
from inferdiff.core.paths import user_path
from inferdiff.models.json_files import read_config
from inferdiff.models.urls import is_url
from inferdiff.report.folder import make_way
from inferdiff.report.terminal import printable
from inferdiff.settings.flags import from_flags


def options_at_start(parsed: argparse.Namespace) -> Options:
    """From here on, the output folder holds no verdict but this run's."""
    try:
        options = from_flags(parsed)
    except UsageError:
        _make_way(parsed.inferdiff_out or Options.out)
        raise
    _make_way(options.out)
    return options


def _make_way(out: Path) -> None:
    if moved := make_way(out):
        print(f"inferdiff: {printable(moved)}", file=sys.stderr)


def with_the_base(options: Options) -> Options:
    """The folder of a LoRA adapter, as the model, stands for its base with that adapter."""
    folder = user_path(options.models[0])
    if options.reference or options.lora or os.path.exists(folder / "config.json"):  # noqa: PTH110 (never raises)
        return options
    if not os.path.isfile(file := folder / "adapter_config.json"):  # noqa: PTH113 (likewise)
        return options
    base = read_config(file).get("base_model_name_or_path")
    is_a_model = isinstance(base, str) and base and not is_url(base)  # a file must not choose a server to call
    return replace(options, models=[str(base)], lora=folder) if is_a_model else options
