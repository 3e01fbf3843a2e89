"""What a run is asked to do. The command line and pytest take the same options, defined here once."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

SUITES = ("decoding", "attention", "golden")
ENGINES = ("transformers",)
DTYPES = ("float32", "float16", "bfloat16")
PROFILES = ("quick", "nightly")
DEFAULT_MODELS = ("tiny:llama", "tiny:mistral", "tiny:mixtral", "tiny:t5")
"""What pytest checks when no model is named: grouped heads, a sliding window, experts, cross-attention."""


@dataclass(frozen=True)
class Options:
    models: Sequence[str] = DEFAULT_MODELS
    suites: Sequence[str] = SUITES
    checks: Sequence[str] = ()
    engines: Sequence[str] = ENGINES
    device: str | None = None
    """``None`` makes a CPU and a GPU instance of each check."""
    dtypes: Sequence[str] = ()
    """Empty means each dtype that fits in memory."""
    prompts: Path | None = None
    profile: str = "quick"
    seed: int = 0
    goldens: Path | None = None
    update_goldens: bool = False
    out: Path = Path("reports/latest")
    replay: dict[str, Any] | None = None
    """The stored input of a finding, which then is the only case that runs."""


def _device(text: str) -> str:
    name = {"gpu": "cuda"}.get(text.lower(), text.lower())
    if not re.fullmatch(r"cpu|cuda(:\d+)?", name):
        raise argparse.ArgumentTypeError(f"{text!r} is not a device: use cpu, cuda or cuda:N")
    return name


def _dtype(text: str) -> str:
    return {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}.get(text.lower(), text.lower())


def _seed(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a seed: use a whole number, 0 or more")
    return int(text)


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _repeatable(what: str, **more: Any) -> dict[str, Any]:
    return {"action": "append", "help": f"{what}; repeatable", **more}


_FLAGS: dict[str, tuple[str, dict[str, Any]]] = {
    "suites": ("suite", _repeatable("suite to run (default: all)", choices=SUITES)),
    "checks": ("check", _repeatable("run only checks whose name contains TEXT", metavar="TEXT")),
    "engines": ("engine", _repeatable("engine to check (default: inferred from the model)", choices=ENGINES)),
    "device": ("device", {"type": _device, "metavar": "DEVICE", "help": "cpu, cuda or cuda:N"}),
    "dtypes": ("dtype", _repeatable("dtype to check (default: all three)", type=_dtype, choices=DTYPES)),
    "prompts": ("prompts", {"type": _path, "metavar": "FILE", "help": "your prompts: text, JSONL or JSON"}),
    "profile": ("profile", {"choices": PROFILES, "help": "how hard to search (default: quick)"}),
    "seed": ("seed", {"type": _seed, "metavar": "N", "help": "seed of the drawn inputs (default: 0)"}),
    "goldens": ("goldens", {"type": _path, "metavar": "DIR", "help": "folder of your goldens (default: goldens)"}),
    "update_goldens": ("update-goldens", {"action": "store_true", "help": "record goldens, replacing stored ones"}),
    "out": ("out", {"type": _path, "metavar": "DIR", "help": "where results go (default: reports/latest)"}),
}


def add_flags(add: Callable[..., object], prefix: str = "") -> None:
    """Declare the options through argparse's ``add_argument`` or pytest's ``addoption``."""
    for name, (flag, settings) in _FLAGS.items():
        add(f"--{prefix}{flag}", dest=f"inferdiff_{name}", default=None, **settings)


def from_flags(parsed: argparse.Namespace) -> Options:
    given = {name: getattr(parsed, f"inferdiff_{name}", None) for name in ("models", *_FLAGS)}
    chosen: dict[str, Any] = {
        name: tuple(dict.fromkeys(value)) if isinstance(value, list) else value
        for name, value in given.items()
        if value is not None
    }
    return Options(**chosen)
