"""Files are read by their content, in bounded memory, and messages show no value from them."""

import json
import os
import pickle
import traceback

import pyarrow
import pyarrow.parquet
import pytest

from splitaudit import InputError
from splitaudit.corpus import json_records, storage
from splitaudit.corpus.reading import Text, get_column_values, read_texts

RECORDS = [{"id": 1, "text": "one"}, {"id": 2, "text": "twö"}]
EXPECTED = [Text("one"), Text("twö")]
CHAT = [{"role": "user", "content": "it's me"}, {"role": "assistant", "content": "hello"}]
CHAT_TEXT = Text("", messages=(("user", "it's me"), ("assistant", "hello")))


def read_file(directory, name, content, column=None):
    (directory / name).write_text(content, encoding="utf-8")
    return read_texts(directory / name, column)


@pytest.mark.parametrize("name", ["data.txt", "data", "data.csv", "data.json", "data.jsonl", "data.jsonl.bak"])
@pytest.mark.parametrize(
    "content",
    [
        "\n".join(map(json.dumps, RECORDS)),
        "\n".join(map(repr, RECORDS)),
        "\n".join(json.dumps(record, indent=2) for record in RECORDS),
        json.dumps(RECORDS),
        json.dumps(RECORDS, indent=2),
        repr(RECORDS),
        json.dumps(["one", "twö"]),
        json.dumps({"version": 1, "data": RECORDS}),
        json.dumps({"id": {"0": 1, "1": 2}, "text": {"0": "one", "1": "twö"}}),
        json.dumps({"columns": ["id", "text"], "index": [0, 1], "data": [[1, "one"], [2, "twö"]]}),
        json.dumps({"id": [1, 2], "text": ["one", "twö"]}),
    ],
)
def test_json_is_parsed_whatever_the_suffix_and_layout(tmp_path, monkeypatch, name, content):
    monkeypatch.setattr(json_records, "CHUNK_CHARACTERS", 3)
    assert read_file(tmp_path, name, content) == EXPECTED


def test_json_list_on_one_line_may_exceed_the_line_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(json_records, "CHUNK_CHARACTERS", 16)
    monkeypatch.setattr(json_records, "MAX_CHARACTERS", 100)
    assert read_file(tmp_path, "data.json", json.dumps(RECORDS * 50)) == EXPECTED * 50
    with pytest.raises(InputError, match="over 100 characters"):
        read_file(tmp_path, "data.json", json.dumps([{"text": "x" * 200}]))
    with pytest.raises(InputError, match="does not end"):
        read_file(tmp_path, "data.json", json.dumps(RECORDS)[:-1])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("data.txt", f"{json.dumps(CHAT)}\n" * 2),
        ("data.json", f"{json.dumps(CHAT)}\n" * 2),
        ("data.txt", f"{CHAT!r}\n" * 2),
        ("data.csv", "messages\n" + f'"{CHAT!r}"\n'.replace('"it\'s me"', '""it\'s me""') * 2),
        ("data.jsonl", (json.dumps({"id": 1, "log": f"[{CHAT[0]!r}\n {CHAT[1]!r}]"}) + "\n") * 2),
    ],
)
def test_serialized_chats_are_parsed(tmp_path, name, content):
    assert read_file(tmp_path, name, content) == [CHAT_TEXT] * 2


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("data.txt", "id\ttext\n1\tone\n2\ttwö"),
        ("data.dat", "id, text\n1, one\n2, twö"),
        ("data.txt", "Export\n\nnr;text\n1;one\n2;twö"),
        ("data.csv", "Key,Text,Labels,Labels\nT-1,one,a,b\nT-2,twö,c,d"),
        ("data.csv", "```csv\ntext,id\none,1\ntwö,2\n```"),
        ("data.json", f"// Export\n```json\n{json.dumps(RECORDS)}\n```"),
        ("data.csv", "Exported,today\nid,text\n1,one\n2,twö"),
        ("data.csv", "Support tickets\n\ntext\none\ntwö"),
        ("data.csv", "Support tickets\n" + ",\n" * 300 + "id,text\n1,one\n2,twö"),
    ],
)
def test_records_are_parsed_whatever_the_suffix_and_title(tmp_path, name, content):
    assert read_file(tmp_path, name, content) == EXPECTED


@pytest.mark.parametrize(
    "lines",
    [
        ["Hello, Ann", "Hello, Bob", "Hello, Eve"],
        ["It costs 1,200 dollars", "It costs 3,400 dollars", "It costs 5,600 dollars"],
        ["| id | text |", "| 1 | one |", "| 2 | two |"],
        ["[10:01] Ann: hello", "[10:02] Bob: hello"],
        ["{name} is a placeholder", '{"a": 1}', "[1] A footnote"],
    ],
)
def test_prose_is_not_taken_for_records(tmp_path, lines):
    assert read_file(tmp_path, "data.txt", "\n".join(lines)) == [Text(line) for line in lines]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("data.csv", "tok_zq7\ntok_zq8\ntok_zq9", "no header"),
        ("data.csv", "zqalice,zqsmith\nbob,jones", "no header"),
        ("data.csv", "17,text,Ann zq has a cough\n18,text,Bob has a cold today", "no header"),
        ("data.txt", "1\tAnn zq has a cough\n2\tBob has a cold\n3\tEve is well", "no header"),
        ("data.txt", 'An export\n{"text": "zq"}', "Line 2 .* JSON record"),
        ("data.txt", '```json\n[{\n  "text": "zq"\n}]\n```', "Line 3 .* JSON record"),
        ("data.yaml", "- text: zq", "unsupported format"),
        ("data.jsonl", '{"zq_alice": "yes", "id": "1"}', "--column: id, and 1 more"),
        ("data.jsonl", '{"zq_alice": 3}', "Give a string"),
        ("data.jsonl", "{\"zq_alice\": \"[{'role': 'zq'\"}", "neither JSON nor"),
        ("data.jsonl", '{"messages": [{"role": "user", "content": [{"type": "zq"}]}]}', "unknown type"),
    ],
)
def test_errors_name_the_cause_and_no_value(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message) as error_info:
        read_file(tmp_path, name, content)
    assert "zq" not in "".join(traceback.format_exception(error_info.value)).replace(str(tmp_path), "")


def test_only_common_or_requested_column_names_are_shown(tmp_path):
    content = "zqalice\nA sentence of several words"
    texts = read_file(tmp_path, "data.csv", content)
    assert texts[0].column is None
    with pytest.raises(InputError, match="Its columns: 1 in all"):
        get_column_values(texts, "email", "--secret")
    assert read_file(tmp_path, "data.csv", content, "ZqAlice")[0].column == "zqalice"
    assert read_file(tmp_path, "data.csv", "Text\none")[0].column == "text"


def test_parquet_reads_only_the_needed_columns(tmp_path):
    path = tmp_path / "data.bin"
    columns = {"text": ["one", "twö"], "account": [7, 8], "html": ["<a>" * 50, "<b>" * 50]}
    pyarrow.parquet.write_table(pyarrow.table(columns), path)
    chunk = pyarrow.parquet.read_metadata(path).row_group(0).column(2)
    with path.open("r+b") as file:
        file.seek(chunk.dictionary_page_offset)
        file.write(b"\xff" * chunk.total_compressed_size)
    texts = read_texts(path, "text", extra_columns=["Account"])
    assert texts == EXPECTED and get_column_values(texts, "account", "--property") == ["7", "8"]
    with pytest.raises(InputError, match="damaged"):
        read_texts(path, "text", extra_columns=["html"])


def test_directory_files_are_read_counted_or_refused(tmp_path):
    data_directory = tmp_path / "data"
    linked_directory = tmp_path / "linked"
    for path in (data_directory / ".git", linked_directory):
        path.mkdir(parents=True)
    for name, content in {"a.txt": "one", "README.md": "about", ".git/HEAD": "main", ".notes": "x"}.items():
        (data_directory / name).write_text(content)
    (linked_directory / "b.txt").write_text(json.dumps(RECORDS[1]))
    (data_directory / "link").symlink_to(linked_directory)
    (linked_directory / "cycle").symlink_to(data_directory)
    texts = read_texts(data_directory)
    assert texts == EXPECTED and texts.skipped_file_count == 3
    for name, create_file in {"c.txt": lambda path: path.symlink_to("missing"), "d.txt": os.mkfifo}.items():
        create_file(data_directory / name)
        with pytest.raises(InputError, match=f"{name} is a broken link or a special file"):
            read_texts(data_directory)
        (data_directory / name).unlink()
    (data_directory / "scan.pdf").write_text("x")
    with pytest.raises(InputError, match=r"scan\.pdf is not a text file"):
        read_texts(data_directory)


def test_text_store_is_a_picklable_sequence(monkeypatch):
    monkeypatch.setattr(storage, "BLOCK_BYTES", 100)
    texts = [Text(f"line\n{index}" * index) for index in range(30)] + [CHAT_TEXT]
    store = pickle.loads(pickle.dumps(storage.TextStore(texts)))
    assert [store[index] for index in range(-31, 31)] == texts * 2
    assert [*store] == texts and store[3:9:2] == texts[3:9:2] and not store[0]
