"""Reading documents from each file format, and finding spans in them."""

import csv
import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from splitaudit import InputError
from splitaudit.corpus.reading import Text, read_texts
from splitaudit.corpus.spans import SPAN_FINDERS, decode_token_pieces, find_spans

TOKENIZER = tiny.build_tokenizer()


def read_nonempty_texts(tmp_path, name, content, column=None):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [*filter(None, read_texts(tmp_path / name, column))]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "one\ntwö\n"),
        ("a.txt", "\ufeff one \r\n\r\ntwö"),
        ("a.jsonl", '{"text": "one", "id": "7"}\n\n{"Text": "twö"}\n{"text": null}'),
        ("a.JSONL", '"one"\n{"body": "twö"}'),
        ("a.json", '[\n {"text": "one"},\n {"text": "twö"}\n]'),
        ("a.csv", "id,text\n1,one\n2,twö\n"),
        ("a.csv", ",kind,text\n0,text,one\n1,image,twö"),
        ("a.csv", "text\none\ntwö"),
        ("a.CSV", '\ufeffsep=;\r\nExport, May;;\r\n;;\r\n ID ; Text ;\r\n1;"one";\r\n;;\r\n2;twö;\r\n'),
        ("a.csv", "id|body\n1|one\nid|body\n2|twö"),
        ("a.tsv", 'id\ttext\n"1" x\tone\n2\ttwö'),
    ],
)
def test_read_texts_accepts_common_file_variants(tmp_path, name, content):
    assert read_nonempty_texts(tmp_path, name, content) == [Text("one"), Text("twö")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", " \n\n", "holds no text"),
        ("a.txt", "one".encode("utf-16"), "UTF-8"),
        ("a.jsonl", '{"text": "one"}\n{"text"', "Line 2"),
        ("a.jsonl", "[" * 100_000, "not JSON"),
        ("a.jsonl", '{"a": "x", "b": "y"}', "--column"),
        ("a.jsonl", '{"text": 3}', "Give a string"),
        ("a.csv", "id,text", "holds no text"),
        ("a.xlsx", "id,text", "Save it as"),
        ("a.csv", "a,b\nx,y", "no header"),
        ("a.csv", "id,text\n1,one, two", "Line 2 .* more fields"),
        ("a.csv", 'id,text\n1,"one\n2,two', "stray quote"),
        ("a.csv", "1,the first of many long documents here\n2,the second of many long documents here", "no header"),
        ("a.csv", "1,Jane has HIV\n2,Bob has not", "no header"),
        ("a.csv", "note\nPatient one; stable; home\nPatient two; worse; ICU", "no header"),
        ("a.jsonl", '{"id": "3f2a9c1e-7b64-4d0a-9c55-0e1f2a3b4c5d", "said": "Hello"}', "--column: id, and 1 more"),
        ("a.jsonl", '{"text": "one"}\n{"id": "abc123"}', "Line 2"),
        ("a.jsonl", '{"Jane Doe has HIV": "yes", "id": "1"}', "--column: id, and 1 more"),
        ("a.csv", "text,Text\nx,y", "two columns"),
        ("a.parquet", "PAR1", "not Parquet"),
        ("a.jsonl", '{"messages": ["hello"]}', "no chat"),
    ],
)
def test_read_texts_reports_why_a_file_is_unreadable(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read_nonempty_texts(tmp_path, name, content)


@given(st.lists(st.text().filter(str.strip), min_size=1, max_size=4))
def test_any_text_round_trips_through_json_lines(tmp_path_factory, texts):
    lines = "\n".join(json.dumps({"note": text, "id": "1"}, ensure_ascii=False) for text in texts)
    assert read_nonempty_texts(tmp_path_factory.mktemp("any"), "a.jsonl", lines, "Note") == [
        Text(text) for text in texts
    ]


def test_span_finders_match_names_numbers_and_identifiers():
    text = "Then Zoë Núñez paid -1,200.50 or 7% to ACME. Ask for key_a9, B52 or 3rd. Bob left."
    matches = {kind: [text[start:end] for start, end in find(text)] for kind, find in SPAN_FINDERS.items()}
    assert matches == {"names": ["Zoë Núñez", "ACME"], "numbers": ["-1,200.50", "7%"], "identifiers": ["key_a9", "B52"]}


@given(st.text("aB1_ .,éЖ語%", max_size=30))
def test_span_tokens_decode_to_the_matched_text(text):
    tokens = TOKENIZER(text).input_ids
    for kind, spans in find_spans(decode_token_pieces(tokens, TOKENIZER)).items():
        decoded = [TOKENIZER.decode(tokens[span.start : span.stop]) for span in spans]
        assert decoded == [text[start:end] for start, end in SPAN_FINDERS[kind](text)]


@given(
    st.lists(st.text(' ab,;"\t\n|é語', min_size=1).map(str.strip).filter(bool), min_size=1, max_size=5),
    st.sampled_from(",;\t|"),
)
def test_any_text_round_trips_through_csv(tmp_path_factory, texts, separator):
    path = tmp_path_factory.mktemp("any") / "a.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([("id", "text"), *enumerate(texts)])
    try:
        assert read_texts(path) == [Text(text) for text in texts]
    except InputError as error:
        assert separator == "\t" and "may join lines" in str(error)


def test_read_texts_selects_the_only_prose_column(tmp_path):
    note = "Seen today for a cough that will not go away"
    assert read_nonempty_texts(tmp_path, "a.csv", f"id,who,remark\n1,Ann,{note}") == [Text(note)]


def test_parquet_directory_and_hub_dataset_give_equal_texts(tmp_path):
    for directory in ("table", "texts/deeper"):
        (tmp_path / directory).mkdir(parents=True)
    pyarrow.parquet.write_table(
        pyarrow.table({"id": [1, 2], "Text": ["one\nmore", "twö"]}), tmp_path / "table/train.parquet"
    )
    for name, text in (("a.txt", "one\r\nmore\n"), ("deeper/b.MD", "twö"), (".hidden.txt", "no")):
        (tmp_path / "texts" / name).write_bytes(text.encode())
    for path in (
        tmp_path / "table/train.parquet",
        tmp_path / "table",
        tmp_path / "texts",
        Path(f"hub:{tmp_path}/table:train"),
    ):
        assert read_texts(path) == [Text("one\nmore"), Text("twö")]


def test_tsv_with_quotes_that_span_rows_is_refused(tmp_path):
    with pytest.raises(InputError, match="may join lines"):
        read_nonempty_texts(tmp_path, "a.tsv", 'id\ttext\n1\t"Hello\n2\tit is 5"')
