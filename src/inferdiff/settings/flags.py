"""The flags that the command line and pytest share, defined here once."""

from __future__ import annotations

import argparse
import errno
import math
import os
import re
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from inferdiff.core.documents import MOST_DIGITS
from inferdiff.core.options import BUDGETS, DTYPES, FLOAT8, INTEGER_DTYPES, PROFILES, REFERENCES, SUITES, Options
from inferdiff.core.paths import user_path
from inferdiff.core.words import SIZE_UNITS, quoted
from inferdiff.settings.pyproject import read_settings, settings_file

_LONGEST = 1e6
"""The longest time in seconds, which is eleven days. The system cannot wait much longer in one call."""


def _device(text: str) -> str:
    name = {"gpu": "cuda"}.get(text.lower(), text.lower())
    if not re.fullmatch(r"cpu|cuda(:\d{1,4})?", name):
        raise argparse.ArgumentTypeError(f"{quoted(text)} is not a device: use cpu, cuda or cuda:N")
    return name


def _dtype(text: str) -> str:
    names = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "int8_float32": "int8", "fp8": FLOAT8}
    return names.get(text.lower(), text.lower())


def engine_name(text: str) -> str:
    from inferdiff.engines import registry  # late: every pytest run imports this module

    return registry.canonical(text)


def _python(text: str) -> str:
    path = path_name(text)
    name = path / "bin/python" if path.is_dir() else os.path.expanduser(text)  # noqa: PTH111 (keeps ./)
    executable = shutil.which(name) if text else None
    if not executable:
        raise argparse.ArgumentTypeError(f"{quoted(text)} is neither an interpreter nor a virtual environment")
    return str(Path(executable).absolute())  # not resolved: a virtual environment's python is a link out of it


def seconds(text: str) -> float:
    if not re.fullmatch(r"\d*\.?\d+", text) or not float(text):
        raise argparse.ArgumentTypeError(f"{quoted(text)} is not a time: use a number of seconds above 0")
    return min(float(_within_digits(text)), _LONGEST)


def _minutes(text: str) -> float:
    if text.lower() == "none":
        return math.inf
    if not re.fullmatch(r"\d*\.?\d+", text) or not float(text):
        raise argparse.ArgumentTypeError(f"{quoted(text)} is not a time: use a number of minutes above 0, such as 0.5")
    return min(float(_within_digits(text)), _LONGEST)


def _temperature(text: str) -> float:
    if not re.fullmatch(r"\d*\.?\d+", text) or not 0.01 <= float(text) <= 100:
        raise argparse.ArgumentTypeError(
            f"{quoted(text)} is not a temperature: use a number from 0.01 to 100, or 1 for greedy rollouts"
        )
    return float(text)


def _seconds_or_zero(text: str) -> float:
    return 0.0 if re.fullmatch(r"0*\.?0+", text) else seconds(text)


def count(text: str) -> int:
    if not text.isdecimal() or not int(_within_digits(text, 9)):
        raise argparse.ArgumentTypeError(f"{quoted(text)} is not a count: use a whole number, 1 or more")
    return int(text)


def _size(text: str) -> int:
    match = re.fullmatch(r"\s*(\d*\.?\d+)\s*([KMGT])(I?)B?\s*", text.upper())
    if not match or not float(_within_digits(match[1], 15)):
        raise argparse.ArgumentTypeError(f"{quoted(text)} is not a size: use a number and a unit, such as 800M or 8G")
    number, unit, is_binary = match.groups()
    scale = 1024 ** (1 + [*SIZE_UNITS].index(unit)) if is_binary else SIZE_UNITS[unit]
    return math.ceil(float(number) * scale)


def _budget(text: str) -> tuple[str, float]:
    match = re.fullmatch(r"\s*(\w+)\s*=\s*(\d*\.?\d+(?:e-?\d+)?)\s*(%?)\s*", text.lower())
    if not match or match[1] not in BUDGETS:
        raise argparse.ArgumentTypeError(
            f"{quoted(text)} is not a budget: use NAME=LIMIT, with one of {', '.join(BUDGETS)}"
        )
    name, number, percent = match.groups()
    limit = float(number) / 100 if percent else float(number)
    if not math.isfinite(limit):
        raise argparse.ArgumentTypeError(f"{quoted(text)}: this budget is too large")
    if name == "perplexity" and limit < 1:
        raise argparse.ArgumentTypeError(f"{quoted(text)}: this budget is a ratio, such as 1.05 for 5% more")
    if name in ("flips", "exact") and limit >= 1:
        raise argparse.ArgumentTypeError(f"{quoted(text)}: this budget is a share, such as 0.02 or 2%")
    return name, limit


def _template(text: str) -> str:
    if "{}" not in text:
        raise argparse.ArgumentTypeError(f"{quoted(text)} has no {{}} where the sentence goes")
    return text


def _seed(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{quoted(text)} is not a seed: use a whole number, 0 or more")
    return int(_within_digits(text))


def _shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*([0-9]+)\s*/\s*([0-9]+)\s*", text)
    if not match or not 1 <= int(_within_digits(match[1], 9)) <= int(_within_digits(match[2], 9)):
        raise argparse.ArgumentTypeError(f"{quoted(text)} is not a shard: use I/N with I from 1 to N, such as 1/2")
    return int(match[1]), int(match[2])


def _within_digits(number: str, digits: int = MOST_DIGITS) -> str:
    if len(number) > digits:
        raise argparse.ArgumentTypeError(f"{quoted(number)} has more than {digits} digits")
    return number


def path_name(text: str) -> Path:
    """A path from a flag. It need not exist, but it must be a name that a file can have."""
    try:
        path = user_path(text)
        path.stat()
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{quoted(text)} has a character that no path can have") from error
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR):
            raise argparse.ArgumentTypeError(f"cannot use {quoted(text)}: {error.strerror}") from error
    return path


def _repeatable(what: str, **more: Any) -> dict[str, Any]:
    return {"action": "append", "help": f"{what}; repeatable", **more}


_FLAGS: dict[str, tuple[str, dict[str, Any]]] = {
    "suites": ("suite", _repeatable("suite to run (default: all)", choices=SUITES)),
    "checks": ("check", _repeatable("run only checks whose name contains TEXT", metavar="TEXT")),
    "engines": (
        "engine",
        _repeatable("engine to check (default: the model's own)", type=engine_name, metavar="E"),
    ),
    "python": ("python", {"type": _python, "metavar": "EXE", "help": "run the engine under this interpreter"}),
    "timeout": (
        "timeout",
        {"type": seconds, "metavar": "S", "help": "seconds for one call to a worker or server (default: 600)"},
    ),
    "device": ("device", {"type": _device, "metavar": "DEVICE", "help": "cpu, cuda or cuda:N"}),
    "memory": (
        "memory",
        {"type": _size, "metavar": "SIZE", "help": "the most that the reference may take (default: what is free)"},
    ),
    "dtypes": (
        "dtype",
        _repeatable("dtype to check (default: all)", type=_dtype, choices=(*DTYPES, *INTEGER_DTYPES, FLOAT8)),
    ),
    "prompts": (
        "prompts",
        {"type": path_name, "metavar": "FILE", "help": "prompts: text, JSON(L), YAML, CSV, TSV or Parquet"},
    ),
    "texts": (
        "text",
        _repeatable("a file or folder of your text, for tokenizers and loss", type=path_name, metavar="PATH"),
    ),
    "parallel": (
        "parallel",
        {"type": path_name, "nargs": 2, "metavar": ("SOURCE", "TARGET"), "help": "sentences and their translations"},
    ),
    "source_template": (
        "source-template",
        {"type": _template, "metavar": "TEXT", "help": "the prompt for each sentence, which replaces {}"},
    ),
    "quantize": ("quantize", _repeatable("check this quantization, such as gptq4, q4_0 or int8", metavar="SCHEME")),
    "code": ("code", {"type": path_name, "metavar": "DIR", "help": "source files to complete (default: Python's own)"}),
    "windows": ("windows", {"type": count, "metavar": "N", "help": "windows of 512 tokens to measure loss on"}),
    "budget": (
        "budget",
        _repeatable("loss to allow, such as kl=0.05 or exact=2%%", type=_budget, metavar="NAME=LIMIT"),
    ),
    "profile": ("profile", {"choices": PROFILES, "help": "how hard to search (default: quick)"}),
    "minutes": ("minutes", {"type": _minutes, "metavar": "N", "help": "fit the run into N minutes; none for no limit"}),
    "seed": ("seed", {"type": _seed, "metavar": "N", "help": "seed of the drawn inputs (default: 0)"}),
    "diagnose": (
        "diagnose",
        {"type": _seconds_or_zero, "metavar": "S", "help": "seconds to shrink and localise each finding; 0 for none"},
    ),
    "goldens": ("goldens", {"type": path_name, "metavar": "DIR", "help": "folder of your goldens (default: goldens)"}),
    "update_goldens": ("update-goldens", {"action": "store_true", "help": "record goldens, replacing stored ones"}),
    "known_issues": ("known-issues", _repeatable("a file of your own known issues", type=path_name, metavar="FILE")),
    "accept": ("accept", _repeatable("a known issue whose findings are not red, or flag:NAME", metavar="ID")),
    "served_model": ("served-model", {"metavar": "NAME", "help": "which of a server's models to ask for"}),
    "server_args": ("server-args", {"metavar": "TEXT", "help": "further arguments of a server that inferdiff starts"}),
    "against": (
        "against",
        {"choices": REFERENCES, "help": "a server's reference (default: the best that can be had)"},
    ),
    "temperature": (
        "temperature",
        {"type": _temperature, "metavar": "T", "help": "recorded logprobs should be those after this temperature"},
    ),
    "lora": (
        "lora",
        {"type": path_name, "metavar": "DIR", "help": "a LoRA adapter to check against its merged weights"},
    ),
    "trust_remote_code": (
        "trust-remote-code",
        {"action": "store_true", "help": "run the Python code that comes with a model, with your rights"},
    ),
    "resume": (
        "resume",
        {"action": "store_true", "help": "go on from a stopped run's answers: the server has not been restarted"},
    ),
    "shard": ("shard", {"type": _shard, "metavar": "I/N", "help": "run part I of N; `inferdiff report` merges them"}),
    "out": ("out", {"type": path_name, "metavar": "DIR", "help": "where results go (default: reports/latest)"}),
}
"""For each field of ``Options``, its flag and the arguments of argparse that declare it."""


FLAG_NAMES = tuple(_FLAGS)
_SETTINGS = _FLAGS | {
    "models": ("model", {"action": "append", "metavar": "MODEL"}),
    "reference": ("reference", {"metavar": "MODEL"}),
}
_SAID_BY_A_COMMAND = ("models", "reference", "engines", "dtypes", "quantize")
"""The settings that do not apply to a run with a launch command."""


def flag_of(name: str) -> str:
    """The flag for a field of ``Options``, without its dashes."""
    return _FLAGS[name][0]


def add_flags(add: Callable[..., object], prefix: str = "", without: Sequence[str] = ()) -> None:
    """Declare the options through argparse's ``add_argument`` or pytest's ``addoption``."""
    for name, (flag, settings) in _FLAGS.items():
        if name not in without:
            add(f"--{prefix}{flag}", dest=f"inferdiff_{name}", default=None, **settings)


def chosen_by_the_user(parsed: argparse.Namespace, options: Options) -> list[str]:
    """The fields of the options that a flag or a setting has given."""
    by_a_flag = [name for name in _FLAGS if getattr(parsed, f"inferdiff_{name}", None) is not None]
    return by_a_flag + [name for name in _FLAGS if flag_of(name) in options.from_settings]


def from_flags(parsed: argparse.Namespace) -> Options:
    """The options that the flags give, over those of the user's settings for which this command has a flag."""
    chosen: dict[str, Any] = {}
    for name in _SETTINGS:
        value = getattr(parsed, f"inferdiff_{name}", None)
        if isinstance(value, list) and name != "parallel":
            chosen[name] = tuple(dict.fromkeys(value))
        elif value is not None:
            chosen[name] = value
    file = settings_file()
    settings = read_settings(file, _SETTINGS) if file else {}
    if command := getattr(parsed, "inferdiff_command", None):
        chosen["command"] = tuple(command)
        settings = {name: value for name, value in settings.items() if name not in _SAID_BY_A_COMMAND}
    if "models" in chosen:
        settings.pop("reference", None)  # it is the original of the settings' models
    settings = {name: value for name, value in settings.items() if hasattr(parsed, f"inferdiff_{name}")}
    for name in settings.keys() & {"accept", "known_issues"}:
        chosen[name] = (*settings[name], *chosen.get(name, ()))
    taken = [_SETTINGS[name][0] for name in settings if name not in chosen]
    values = settings | chosen
    if values.get("minutes") == math.inf:
        del values["minutes"]
    return Options(**values, from_settings=taken, settings_file=file if taken else None)
