"""A server's URL as the name of a model. ``URL#NAME`` names one of several models that it serves."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from urllib.parse import urlsplit

from inferdiff.core.errors import UsageError

KEY_VARIABLE = "INFERDIFF_API_KEY"
_SHAPE = "http://HOST:PORT, with or without /v1"


@dataclass(frozen=True)
class Address:
    root: str
    """What comes before ``/v1``."""
    model: str | None


def is_url(name: str) -> bool:
    return bool(re.match(r"\s*[A-Za-z][A-Za-z0-9+.-]*://", name))


def address_of(name: str) -> Address:
    """The parts of a server's URL. No message repeats the URL: it may hold a secret."""
    url, _, model = name.partition("#")
    key = api_key() or ""
    # A password may hold any character, so an @ counts wherever it is, but for the name of a model.
    if "@" in url or "?" in url or (len(key) >= 8 and key in name):
        raise UsageError(
            "A server's URL is stored in results and scripts, so it must hold no user, password, query or key. "
            f"Put the API key in {KEY_VARIABLE}."
        )
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or not url.isprintable() or " " in url:
        raise UsageError(f"That is no URL of a server. Use {_SHAPE}.")
    path = re.sub(r"/v1(/models|(/chat)?/completions)?$", "", parts.path.rstrip("/"))
    return Address(f"{parts.scheme}://{parts.netloc}{path}", model or None)


def api_key() -> str | None:
    """The key for servers. OPENAI_API_KEY is not read: it is for one provider, and would go to any host named."""
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UsageError(f"{KEY_VARIABLE} has a line break or another character that an HTTP header cannot hold.")
    return key or None
