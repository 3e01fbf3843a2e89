"""However a server echoes the API key, nothing of it is left in its words."""

import base64
import json
import re
from urllib.parse import quote

import pytest

from inferdiff.engines.server.client import Client
from inferdiff.engines.server.failures import message_of
from inferdiff.engines.server.key import Key

KEY = "sk-Qz7w/Xv9K+pJ4m_Rw8N-bH2cYd6FgL0a"
PIECES = re.findall(".{1,5}", KEY)


@pytest.mark.parametrize(
    "echo",
    [
        KEY,
        KEY[:-3],
        KEY[4:],
        KEY[9:25],
        KEY.upper(),
        f"{KEY[:7]}{'*' * 20}{KEY[-4:]}",
        f"{KEY[:5]}...{KEY[-3:]}",
        f"{KEY[:16]}\u2026{KEY[-16:]}",
        f"ending in {KEY[-5:]}",
        KEY.replace("/", "\\/"),
        json.dumps(json.dumps(KEY).replace("+", "\\u002b").replace("/", "\\/")),
        "".join(f"\\u{ord(char):04x}" for char in KEY),
        "".join(f"&#{ord(char)};" for char in KEY),
        quote(quote(KEY, safe="")),
        " ".join(KEY),
        "\u200b".join(KEY),
        json.dumps("\n".join(PIECES)),
        json.dumps(PIECES),
        f"{KEY[:20]} and then {KEY[20:]}",
    ],
)
def test_an_echo_is_hidden(echo, monkeypatch):
    monkeypatch.setenv("INFERDIFF_API_KEY", KEY)
    shown = Client("http://127.0.0.1", 1).sanitize(message_of({"error": {"message": f"Wrong: {echo} is no good"}}))
    assert re.fullmatch(r"Wrong: (ending in )?(\W*\[key\]( and then)?)+\W* is no good", shown), shown


def test_pieces_with_words_between_them_are_hidden():
    said = json.dumps({f"part{at}": piece for at, piece in enumerate(re.findall("[A-Za-z0-9]{4}", KEY))})
    assert not [piece for piece in json.loads(said).values() if piece in Key(KEY).redact(said)]


@pytest.mark.parametrize("key", [KEY, "token-abc123", "EMPTY", ""])
def test_other_words_stay_as_they_are(key):
    said = "The task-queue is empty: token 123 of 4,096 tokens... CUDA out of memory (abc)."
    assert Key(key).redact(said) == said


def test_a_short_key_is_hidden_whole():
    assert Key("a/b1").redact("a/b1 or a%2Fb1") == "[key] or [key]"


def test_a_model_may_share_a_word_with_the_key():
    assert Key(KEY).is_mostly_in(f"org/{KEY[:-4]}")
    assert not Key("my-llama3-instruct-key").is_mostly_in("llama3-instruct")


@pytest.mark.parametrize("before", ["", "a", "Bearer ", "user:", "Authorization: Bearer "])
@pytest.mark.parametrize(
    "encode", [base64.b64encode, base64.urlsafe_b64encode, base64.encodebytes, base64.b32encode, base64.b16encode]
)
def test_an_encoded_echo_is_hidden(encode, before):
    echo = encode(f"{before}{KEY} was refused".encode()).decode().strip()
    shown = Key(KEY).redact(f"Wrong: {echo} is no good")
    assert shown.startswith("Wrong: ")
    assert shown.endswith(" is no good")
    assert "[key]" in shown
    assert echo[len(echo) // 2 :][:8] not in shown
    assert len(shown) < len("Wrong: [key] is no good") + len(encode(b" was refused")) + 8


def test_other_encoded_words_stay_as_they_are():
    said = base64.b64encode(b"The task queue is empty, and this is no key.").decode()
    assert Key(KEY).redact(said) == said
