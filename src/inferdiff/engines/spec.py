"""What is known of an engine before it is imported."""

from __future__ import annotations

from dataclasses import dataclass

from inferdiff.core.options import DTYPES


@dataclass(frozen=True)
class EngineSpec:
    title: str
    module: str
    install: str
    offers: frozenset[str]
    """Capabilities. A check that needs another one has no instance for this engine."""
    adapter: str = ""
    tokenizer: str = ""
    script: str = ""
    """The module with its part of a standalone script. Without one, a finding gets a script that replays it."""
    dtypes: tuple[str, ...] = DTYPES
    kernels: tuple[str, ...] = ()
    caches: tuple[str, ...] = ()
    drafts: tuple[str, ...] = ()
    packed: bool = False
    """Whether it runs GPTQ or AWQ checkpoints, and only those."""
    environment: tuple[tuple[str, str], ...] = ()
    """Defaults for its worker's variables."""
    third_party: bool = False
    """Whether another package adds it. It then runs the checkpoint itself, through ``inferdiff.adapter``."""
    version: str = ""
    """Of a third party's engine, as its adapter declares it."""
