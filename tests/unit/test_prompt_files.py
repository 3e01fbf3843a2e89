"""Prompt files are read as people save them."""

import json

import pytest

from inferdiff.core.errors import UsageError
from inferdiff.inputs.prompts import PACKAGED, read_prompts

CHAT = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_keeps_its_whitespace(encoding, newline, tmp_path):
    path = tmp_path / "prompts.txt"
    path.write_bytes(newline.join(["  café \t", "", "a\u2028b", ""]).encode(encoding))
    assert [prompt.content for prompt in read_prompts(path)] == ["  café \t", "a\u2028b"]


@pytest.mark.parametrize("name", ["p.jsonl", "p.json"])
@pytest.mark.parametrize("as_array", [False, True])
def test_json_forms(name, as_array, tmp_path):
    entries = ["one\ntwo", {"prompt": "three", "id": 3}, {"Messages": [{"role": "User", "content": "Hi"}], "text": "x"}]
    (tmp_path / name).write_text(json.dumps(entries, indent=2) if as_array else "\n\n".join(map(json.dumps, entries)))
    assert [prompt.content for prompt in read_prompts(tmp_path / name)] == ["one\ntwo", "three", CHAT]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "table",
    [
        'id,prompt,text\r\n1," a, b ",x\r\n,,\r\n\r\n2,"say ""hi""\nnow",y\r\n',
        'sep=;\nPrompts;\n\nNr.;" PROMPT "\n1; a, b \n2;"say ""hi""\nnow"\n',
        'Question\tid\n a, b \t1\n"say ""hi""\nnow"\t2',
        'id, prompt\n1, " a, b "\n2, "say ""hi""\nnow"',
        'prompts\n a, b \n"say ""hi""\nnow"\n',
    ],
)
def test_tables(table, encoding, tmp_path):
    (tmp_path / "p.csv").write_bytes(table.encode(encoding))
    assert [prompt.content for prompt in read_prompts(tmp_path / "p.csv")] == [" a, b ", 'say "hi"\nnow']


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("p.txt", b" \n", "holds no prompts"),
        ("p.jsonl", b"", "holds no prompts"),
        ("p.txt", b"fine\ncaf\xe9\n", "line 2 is not UTF-8"),
        ("p.txt", "no mark".encode("utf-16-le"), "NUL"),
        ("p.xlsx", b"PK", "Save it as CSV"),
        ("p.csv", b"hello\nworld\n", "no column of prompts"),
        ("p.csv", b"prompt\n", "holds no prompts"),
        ("p.csv", b"question,text\na,b\n", "line 1 has both 'question' and 'text'"),
        ("p.csv", b"id,prompt\n1,well, hi\n", "line 2 has 3 cells"),
        ("p.csv", b"id,prompt\n1,hi\n2,\n", "line 3 has nothing in the column"),
        ("p.csv", b'id,prompt\n1,"hi\n2,there\n', "line 2 is not a valid row"),
        pytest.param("p.txt", b"a\n" * 10_001, "takes up to 10,000", id="many"),
        pytest.param("p.txt", b"a" * 20_000_001, "larger than the 20 MB", id="large"),
        ("p.jsonl", b'"fine"\n{"prompt": \n', "line 2 is not JSON"),
        ("p.jsonl", b'"fine"\n{"answer": "hi"}\n', "line 2 is not a prompt"),
        ("p.jsonl", b'"fine"\n""\n', "line 2 is an empty prompt"),
        ("p.jsonl", b'{"prompt": "a", "messages": []}', "has both"),
    ],
)
def test_a_bad_file_names_the_cause(name, data, message, tmp_path):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(UsageError, match=message):
        read_prompts(tmp_path / name)


def test_the_packaged_prompts():
    kinds = {json.loads(line)["kind"] for line in PACKAGED.read_text().splitlines()}
    assert kinds >= {"prose", "chat", "code", "translation", "long"}
    assert read_prompts(PACKAGED)[0].content == "Question: Who is the lead singer of Coldplay? Answer:"
