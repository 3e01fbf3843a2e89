"""Find the keys and tokens in the words of a command, so that no output holds them."""

from __future__ import annotations

import re
from collections.abc import Sequence

HIDDEN = "[key]"
"""What every output has in place of a secret."""

_OF_A_VOCABULARY = ("bos", "eos", "eot", "pad", "unk", "sep", "cls", "mask", "start", "end", "stop", "image")
"""Such a token is no secret, as in --override-kv tokenizer.ggml.add_bos_token=bool:false."""
_TOKEN = "".join(rf"(?<![\W_]{kind}[-_])" for kind in _OF_A_VOCABULARY) + "token"
_SECRET_WORD = rf"(?:api_?keys?|keys?|{_TOKEN}|secret|password|passwd|credentials|auth|authorization|connect-code)"
_WITH_ANY_ENDING = r"(?:api[-_]?key|access[-_]key|secret|password|hf[-_]token)[-_](?!.*(?:file|path)$).*"
"""As in VLLM_API_KEY_STAGING. A variable of the shell is shown as a part of the command, though nobody typed it."""
_SECRET_NAME = re.compile(rf"(?:^|[-_.])(?:{_SECRET_WORD}|{_WITH_ANY_ENDING})$", re.IGNORECASE)
_WITHIN_A_WORD = (
    re.compile(r"://([^/\s]+)@"),  # a URL's user and password
    re.compile(r"://[^?\s]*\?([^\s\"']+)"),  # a URL's query, which may be a signature
    re.compile(rf"[\"'][\w-]*?{_SECRET_WORD}[\"']\s*:\s*[\"']([^\"']+)", re.IGNORECASE),  # a field of JSON
    re.compile(rf"(?:^|[-_.,]){_SECRET_WORD}=([^\s,]+)", re.IGNORECASE),
    re.compile(r"\bBearer\s+([^\s\"']+)"),
    re.compile(r"\b(hf_[A-Za-z0-9]{20,}|sk-[\w-]{16,})"),
)


def names_a_secret(name: str) -> bool:
    """Whether the value of this flag or variable is a secret, as that of --api-key or HF_TOKEN."""
    return bool(_SECRET_NAME.search(name))


def secrets_in(word: str) -> list[str]:
    """The parts of a word that look like a secret."""
    return [secret for pattern in _WITHIN_A_WORD for secret in pattern.findall(word)]


def without_secrets(words: Sequence[str]) -> tuple[str, ...]:
    """The words with ``HIDDEN`` in place of each secret."""
    shown = []
    for previous, word in zip(["", *words], words, strict=False):
        if previous.startswith("-") and names_a_secret(previous) and not word.startswith("--"):
            shown.append(HIDDEN)
            continue
        for secret in secrets_in(word):
            word = word.replace(secret, HIDDEN)
        shown.append(word)
    return tuple(shown)
