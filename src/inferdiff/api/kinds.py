"""Which kind of candidate ``assert_agree`` has got. Telling that imports neither torch nor pytest."""

from __future__ import annotations

from inferdiff.models.urls import is_url


def is_a_server(candidate: object) -> bool:
    """Whether the candidate is a URL, or the words of a launch command."""
    return is_url(candidate) if isinstance(candidate, str) else isinstance(candidate, list | tuple)
