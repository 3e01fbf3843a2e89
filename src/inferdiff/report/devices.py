"""What a report may say of the device of a result."""

from __future__ import annotations

from collections.abc import Iterable

from inferdiff.core.options import AGAINST_MODEL
from inferdiff.core.results import ANSWERED, ASKED_OF, Result
from inferdiff.models.urls import is_url


def engine_device(result: Result) -> str | None:
    """The device that the engine ran on. Of a user's server that is not known: the stored one is the reference's."""
    is_the_users_server = result.run.get("command") or is_url(result.model) or ANSWERED in result.details
    return None if is_the_users_server and ASKED_OF not in result.details else result.device


def engine_devices(results: Iterable[Result]) -> list[str]:
    return list(dict.fromkeys(filter(None, map(engine_device, results))))


def device_label(result: Result) -> str:
    """The device for a heading. For a server it names only a reference on a GPU, which is a run of its own."""
    if device := engine_device(result):
        return device
    has_a_model = result.reference or result.run.get("against") == AGAINST_MODEL
    return f"reference on {result.device}" if has_a_model and result.device != "cpu" else ""


def device_and_dtype(result: Result, dtypes: str | None = None) -> str:
    return f"{device_label(result)} {dtypes or result.dtype}".lstrip()


def engine_on_device(result: Result, engine: str) -> str:
    """As in "transformers on cuda"."""
    if device := engine_device(result):
        return f"{engine} on {device}"
    return ", ".join(filter(None, [engine, device_label(result)]))
