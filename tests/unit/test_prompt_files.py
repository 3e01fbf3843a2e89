"""Prompt files are read as people save them."""

import json

import pyarrow.parquet
import pytest

from inferdiff.core.errors import UsageError
from inferdiff.inputs.prompts import PACKAGED, read_prompt_file, read_prompts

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
        ("p.tsv", b'id\tprompt\n1\t"To be\n2\tor not"\n3\tthird\n', "line 2 opens a quote that a later line closes"),
        ("p.csv", b"prompt\n[{'role': 'user'} {'role': 'user'}]\n", "line 2 has messages that are not JSON"),
        ("p.yaml", b"- fine\n- a: b: c\n", "line 2 is not YAML"),
        ("p.yaml", b"- fine\n- no\n", "entry 2 is not a prompt"),
        ("p.jsonl", b'```json\n"fine"\n```', "line 1 is not JSON: it is a Markdown fence"),
        ("p.jsonl", b'"fine"\n// more\n', "line 2 is not JSON: JSON has no comments"),
        ("p.json", b'["fine",\n]', "comma"),
        ("p.json", b'{"columns": ["prompt", "prompt"], "data": [["a", "b"]]}', "two columns of one name"),
        ("p.jsonl", b"{'prompt': 'Hi'}", "as Python prints them"),
        ("p.yaml", b"&loop [*loop]", "as YAML"),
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


def read(tmp_path, name, content):
    (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return read_prompt_file(tmp_path / name)


@pytest.mark.parametrize(
    ("table", "prompts", "column"),
    [
        (
            "id,type,query\n1,question,What is 2+2?\n2,creative,Write a poem\n",
            ["What is 2+2?", "Write a poem"],
            "query",
        ),
        (",prompt\n0,What is it\n1,question\n2,Third\n", ["What is it", "question", "Third"], "prompt"),
        ("prompt\nfirst\ntext,input\nthird\n", ["first", "text,input", "third"], "prompt"),
        ("text,kind\nWhy is that?,prompt\nAnd this?,question\n", ["Why is that?", "And this?"], "text"),
    ],
)
def test_a_row_of_data_is_never_the_header(table, prompts, column, tmp_path):
    file = read(tmp_path, "p.csv", table)
    assert [prompt.content for prompt in file.prompts] == prompts
    assert f"Read {len(prompts)} prompts of p.csv, from the column '{column}'." in file.note


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.csv", "My prompts\nmade today\nby me\nfor you\nprompt\nHello there\nName a river\n"),
        ("p.txt", "id\tprompt\r\n1\tHello there\r\n2\tName a river\r\n"),
        ("p.txt", "id,prompt\n1,Hello there\n2,Name a river\n"),
        ("p.yaml", "prompts:\n  - Hello there\n  - >-\n    Name a\n    river\n"),
        ("p.yml", "prompt: Hello there\nmade: 2025-01-01\n---\nprompt: Name a river\n"),
        ("p.json", {"prompt": {"0": "Hello there", "1": "Name a river"}, "id": {"0": 7, "1": 8}}),
        ("p.json", {"0": {"prompt": "Hello there"}, "1": {"prompt": "Name a river"}}),
        ("p.json", {"columns": ["id", "prompt"], "index": [0, 1], "data": [[7, "Hello there"], [8, "Name a river"]]}),
        ("p.json", {"prompt": ["Hello there", "Name a river"], "id": [7, 8]}),
    ],
)
def test_files_as_people_save_them(name, text, tmp_path):
    assert [prompt.content for prompt in read(tmp_path, name, text).prompts] == ["Hello there", "Name a river"]


@pytest.mark.parametrize("line", ["Prompt, please", "Question\tWhat is two and two?", "text,input", "prompt"])
def test_a_line_of_text_is_no_header(line, tmp_path):
    assert [prompt.content for prompt in read(tmp_path, "p.txt", f"{line}\nHi").prompts] == [line, "Hi"]


def test_a_null_among_numbers_stays_a_null(tmp_path):
    with pytest.raises(UsageError, match="entry 2 has both"):
        read(tmp_path, "p.json", {"prompt": {"0": "Hi", "1": "Bye"}, "messages": {"1": 1.5, "0": None}})


def test_a_quoted_cell_of_a_tsv_may_hold_code(tmp_path):
    [prompt] = read(tmp_path, "p.tsv", 'id\tprompt\n1\t"def f():\n\treturn"\n').prompts
    assert prompt.content == "def f():\n\treturn"


@pytest.mark.parametrize("write", [repr, json.dumps])
def test_a_cell_may_hold_a_conversation(write, tmp_path):
    cell = write(CHAT).replace('"', '""')
    file = read(tmp_path, "p.csv", f'prompt,reward\n"{cell}",1\n"[{{\'a\': 1}}]",0\n')
    assert [prompt.content for prompt in file.prompts] == [CHAT, "[{'a': 1}]"]


def test_without_a_column_of_prompts_the_columns_are_listed(tmp_path):
    with pytest.raises(UsageError, match="has the columns 'id', 'type', 'body'"):
        read(tmp_path, "p.csv", "id,type,body\n1,question,What is 2+2?\n2,creative,Write a poem\n")


SYSTEM = {"role": "system", "content": "Be terse"}
TOOL = {"type": "function", "function": {"name": "add", "parameters": {}}}
CALL = {"id": "1", "type": "function", "function": {"name": "add", "arguments": {"a": 2}}}
SENT = CALL | {"function": {"name": "add", "arguments": '{"a": 2}'}}
ANSWER = {"role": "tool", "content": "5", "tool_call_id": "1"}
PARTS = [{"type": "text", "text": "Hi"}, {"type": "image_url", "image_url": {"url": "x.png"}}]


@pytest.mark.parametrize(
    ("entry", "messages", "said"),
    [
        (
            {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]},
            CHAT,
            "left for the model to give",
        ),
        ({"custom_id": "a", "body": {"messages": CHAT, "temperature": 1}}, CHAT, "fields 'body.temperature', "),
        ({"instruction": "Hi", "input": "", "output": "Hello"}, CHAT, "'output' is not used"),
        ({"instruction": "Add", "input": "1 2"}, [{"role": "user", "content": "Add\n\n1 2"}], "'instruction', 'input'"),
        ({"messages": [{"role": "user", "content": PARTS}]}, CHAT, "'image_url' are left out"),
        ({"system": "Be terse", "messages": CHAT}, [SYSTEM, *CHAT], "'messages', 'system'"),
        ({"system": "Be terse", "prompt": "Hi", "stop": ["x"]}, [SYSTEM, *CHAT], "'stop' is not used"),
        (
            {
                "messages": [*CHAT, {"role": "assistant", "content": None, "tool_calls": [SENT]}, ANSWER],
                "tools": [TOOL],
            },
            [*CHAT, {"role": "assistant", "content": "", "tool_calls": [CALL]}, ANSWER],
            "'messages', 'tools'",
        ),
    ],
)
def test_conversations_are_read_and_nothing_is_dropped_without_a_word(entry, messages, said, tmp_path):
    file = read(tmp_path, "p.jsonl", entry)
    assert [(prompt.content, prompt.tools) for prompt in file.prompts] == [(messages, entry.get("tools"))]
    assert said in file.note


@pytest.mark.parametrize("value", ["[" * 1000 + "]" * 1000, "9" * 5000])
def test_json_past_its_limits_is_refused(value, tmp_path):
    with pytest.raises(UsageError, match=r"nested more than|integer of more than"):
        read(tmp_path, "p.jsonl", f'"fine"\n{{"prompt": "a", "id": {value}}}')


def test_parquet(tmp_path):
    rows = [{"messages": CHAT, "system": None}, {"messages": CHAT, "system": "Be terse"}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := tmp_path / "p.parquet")
    assert [prompt.content for prompt in read_prompts(file)] == [CHAT, [SYSTEM, *CHAT]]
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(UsageError, match="as Parquet"):
        read_prompts(file)
