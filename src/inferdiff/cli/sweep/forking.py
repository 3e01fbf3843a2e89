"""The server from which each architecture's process is forked. Importing this costs nothing."""

from __future__ import annotations

import multiprocessing
from multiprocessing import forkserver

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["inferdiff.cli.sweep.child"])


def start_server() -> None:
    """It then imports torch while the caller does."""
    forkserver.ensure_running()
