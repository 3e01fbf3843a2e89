"""Split the body of a reply into its JSON documents: server-sent events, lines of JSON, or one whole document."""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any

from inferdiff.core.documents import parse
from inferdiff.engines.server import failures
from inferdiff.engines.server.transport import HttpReply

_START_OF_EVENTS = re.compile(rb"(\xef\xbb\xbf)?\s*(data|event|error|id|retry|):")
"""Any field of an event, or a comment. A byte order mark may come first."""
_BETWEEN_JSON_LINES = re.compile(rb"\}\r?\n\{")
_FOREIGN_EVENT = re.compile(rb"(?m)^data:(?![ \t]*(\{|(null|\[DONE\])?[ \t\r]*$)).*\n")
"""An event that is not empty, not a JSON object, and not the mark of the stream's end."""
_LIST_FIELDS = ("choices", "tool_calls", "bytes", "tokens", "token_logprobs", "top_logprobs", "token_ids")
_OBJECT_FIELDS = ("message", "delta", "logprobs", "function", "usage", "prompt_tokens_details")
_TEXT_FIELDS = ("content", "reasoning", "reasoning_content", "name", "arguments")


def documents(reply: HttpReply) -> Iterator[tuple[float, Any]]:
    """Each document, with the time at which its end arrived. One that is no JSON raises ``ValueError``.

    The body itself tells how it is framed, since a gateway may give it any content type.
    """
    body = reply.body
    if _START_OF_EVENTS.match(body):
        yield from _events(reply)
    elif _BETWEEN_JSON_LINES.search(body):
        for arrival, line in _lines(reply):
            yield arrival, _parse_document(line)
    else:
        yield reply.received, _parse_document(_decode(body))


def declares_events(reply: HttpReply) -> bool:
    return "event-stream" in reply.content_type


def require_declared_framing(reply: HttpReply, *, streamed: bool) -> None:
    """Raise a crash unless the body is what the request and the content type promise: events, or one document."""
    body = reply.body
    if not body.strip():
        return
    has_events = bool(_START_OF_EVENTS.match(body))
    if streamed and declares_events(reply):
        if not has_events or _FOREIGN_EVENT.search(body):
            raise failures.unreadable()
        if body.endswith(b"}"):  # a client drops such an event
            raise failures.cut("its last event does not end")
    elif has_events or _BETWEEN_JSON_LINES.search(body) or body.startswith(codecs.BOM_UTF8):
        raise failures.unreadable()


def _events(reply: HttpReply) -> Iterator[tuple[float, Any]]:
    """The JSON objects among the server-sent events. Each of these servers puts an event on one line."""
    for arrival, line in _lines(reply):
        field, _, data = line.partition(":")
        if field == "error":  # llama-server's own field
            yield arrival, {"error": parse(data)}
        elif field == "data" and data.lstrip().startswith("{"):
            try:
                yield arrival, parse(data, _loads)
            except ValueError:
                if line.endswith("\n"):
                    raise
                raise failures.cut("its JSON does not end") from None


def _lines(reply: HttpReply) -> Iterator[tuple[float, str]]:
    """Each line with its line break, if it has one, and the time at which its end arrived."""
    unfinished = b""
    for arrival, piece in reply.pieces:
        *lines, unfinished = (unfinished + piece).split(b"\n")
        for line in lines:
            yield arrival, _decode(line) + "\n"
    if unfinished:
        yield reply.received, _decode(unfinished)


def _parse_document(text: str) -> Any:
    """The JSON of a line or of a whole body. An empty text and ``null`` give an empty object."""
    text = text.strip()
    if text.startswith("{") and not text.endswith("}"):
        raise failures.cut("its JSON does not end")
    return parse(text or "null", _loads) or {}


def _loads(text: str) -> Any:
    """Python's own parser reads the NaN and Infinity that some servers send, which msgspec's refuses."""
    return json.loads(text, object_hook=_with_empty_fields_mended)


def _with_empty_fields_mended(document: dict[str, Any]) -> dict[str, Any]:
    """The object with each empty field as ``schema`` expects it, whether that came as ``[]`` or as ``{}``.

    A gateway in Lua or PHP has one type for both, and a server may write either where it has nothing to say.
    """
    for field in _LIST_FIELDS:
        if document.get(field) == {}:
            document[field] = []
    for field in (*_OBJECT_FIELDS, *_TEXT_FIELDS):
        if document.get(field) in ([], {}):
            document[field] = None
    return document


def _decode(data: bytes) -> str:
    return data.decode("utf-8-sig", errors="replace")
