"""The programs whose launch commands inferdiff reads. Each module has one program's flags."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import PurePath

from inferdiff.core.errors import UsageError
from inferdiff.core.launch import Launch
from inferdiff.engines.server.programs.base import Program
from inferdiff.engines.server.programs.llamacpp import LlamaServer
from inferdiff.engines.server.programs.mlx import MlxServer
from inferdiff.engines.server.programs.ollama import OllamaServe
from inferdiff.engines.server.programs.sglang import SglangServer
from inferdiff.engines.server.programs.vllm import VllmServe

PROGRAMS: tuple[Program, ...] = (LlamaServer(), VllmServe(), SglangServer(), MlxServer(), OllamaServe())

_RUN_IT_ELSEWHERE = re.compile(
    r"docker|podman|nerdctl|kubectl|ssh|srun|sudo|systemd-run|setsid|tmux|screen|mlx\.launch"
)
"""Wrappers whose server would not be a child of this process, so that inferdiff could neither reach nor stop it."""
_OF_A_SHELL = re.compile(r"[&|;]+|\d?>>?(&\d)?")
_BY_ITS_URL = "Or start the server yourself, and run: inferdiff check URL"


def read_command(words: Sequence[str]) -> tuple[Program, Launch]:
    """The program that a command starts, and its settings, with those that it would take from the environment."""
    if not words:
        raise UsageError(
            "The launch command is empty. Type it after --, as in: inferdiff check -- llama-server -m FILE"
        )
    if operator := next(filter(_OF_A_SHELL.fullmatch, words), None):
        raise UsageError(
            f"The launch command has {operator!r}, but no shell reads it. Give the server's command alone."
        )
    ends = {program: end for program in PROGRAMS if (end := program.end_of_its_name(words))}
    for program in sorted(ends, key=ends.__getitem__):  # a later name is a value, as of --served-model-name
        if launch := program.read(words):
            _refuse_wrappers(words[: ends[program]])
            return program, launch
    _refuse_wrappers(words)
    if len(words) == 1 and " " in words[0]:
        raise UsageError("The launch command is one word in quotes. Type it after -- without them.")
    known = ", ".join(program.example for program in PROGRAMS)
    raise UsageError(f"The launch command starts none of the servers that inferdiff knows: {known}. {_BY_ITS_URL}")


def _refuse_wrappers(words: Sequence[str]) -> None:
    for name in (PurePath(word).name for word in words):
        if _RUN_IT_ELSEWHERE.fullmatch(name):
            raise UsageError(
                f"inferdiff cannot restart and stop a server under {name}. Run inferdiff where the server runs, with "
                f"the server's own command. {_BY_ITS_URL}"
            )
