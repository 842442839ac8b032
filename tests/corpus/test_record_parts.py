"""Every text-bearing part of a record is counted, rendered and scored."""

import csv
import json
from decimal import Decimal

import pyarrow
import pyarrow.parquet
import pytest
import tiny

from splitaudit import InputError
from splitaudit.corpus.reading import Text, read_texts
from splitaudit.corpus.scanning import scan_corpus
from splitaudit.corpus.spans import decode_token_pieces, find_spans
from splitaudit.corpus.tokenization import tokenize_text

TEMPLATES = {
    "content_only": "{% for m in messages %}<{{ m.role }}>{{ m.content }}\n{% endfor %}",
    "native": (
        "{% if tools %}<tools>{{ tools | tojson }}{% endif %}{% for m in messages %}<{{ m.role }}>"
        "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
        "{{ m.content | tojson if m.role == 'tool' else m.content }}{% for call in m.tool_calls %}"
        "<call>{{ call.function.name }}:{{ call.function.arguments | tojson }}{% endfor %}\n{% endfor %}"
    ),
    "drops_roles": (
        "{% for m in messages if m.role in ('user', 'assistant') %}<{{ m.role }}>{{ m.content }}\n{% endfor %}"
    ),
    "alternating": (
        "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}"
        "{{ raise_exception('Roles must alternate') }}{% endif %}<{{ m.role }}>{{ m.content }}\n{% endfor %}"
    ),
    "strips_thinking": "{% for m in messages %}<{{ m.role }}>{{ m.content.split('</think>')[-1] }}\n{% endfor %}",
}


def create_turn(role, content=None, **fields):
    return {"role": role, "content": content, **fields}


def create_call(arguments):
    return {"id": "call_1", "type": "function", "function": {"name": "find", "arguments": arguments}}


QUESTION = create_turn("user", "Who is MRN_1?")
ANSWER = create_turn("assistant", "See MRN_2.")
# Each record with the record numbers of each of its documents.
RECORDS = {
    "openai": (
        {
            "tools": [{"type": "function", "function": {"name": "find", "description": "Such as MRN_3"}}],
            "messages": [
                create_turn("developer", "MRN_4"),
                QUESTION | {"name": "MRN_5"},
                create_turn("assistant", tool_calls=[create_call(json.dumps({"id": "é\nMRN_6"}))], reasoning="MRN_7"),
                create_turn("tool", 'Found:\nMRN_8 "x"', tool_call_id="call_1"),
                create_turn("assistant", tool_calls=[create_call({"MRN_9": ["MRN_0", 3, None]})]),
                create_turn("assistant", refusal="Not MRN_2"),
            ],
        },
        ["0123456789"],
    ),
    "anthropic": (
        {
            "system": [{"type": "text", "text": "MRN_0"}],
            "messages": [
                create_turn(
                    "user",
                    [
                        {"type": "text", "text": "MRN_1"},
                        {"type": "image", "source": {"type": "base64", "data": "AAAA"}},
                        {"type": "document", "source": {"type": "text", "data": "MRN_2"}},
                    ],
                ),
                create_turn(
                    "assistant",
                    [
                        {"type": "thinking", "thinking": "MRN_3", "signature": "x"},
                        {"type": "tool_use", "id": "a", "name": "find", "input": {"id": "MRN_4"}},
                    ],
                ),
                create_turn("user", [{"type": "tool_result", "content": [{"type": "text", "text": "MRN_5"}]}]),
            ],
        },
        ["012345"],
    ),
    "gemini": (
        {
            "systemInstruction": {"parts": [{"text": "MRN_0"}]},
            "contents": [
                {"role": "user", "parts": [{"text": "MRN_1"}]},
                {"role": "model", "parts": [{"functionCall": {"name": "find", "args": {"id": "MRN_2"}}}]},
                {
                    "role": "user",
                    "parts": [{"functionResponse": {"name": "find", "response": {"text": "MRN_3", "to": "MRN_4"}}}],
                },
            ],
        },
        ["01234"],
    ),
    "responses": (
        {
            "instructions": "MRN_0",
            "input": [
                create_turn("user", [{"type": "input_text", "text": "MRN_1"}]),
                {"type": "reasoning", "summary": [{"type": "summary_text", "text": "MRN_2"}]},
                {"type": "function_call", "name": "find", "call_id": "a", "arguments": '{"id": "MRN_3"}'},
                {"type": "function_call_output", "call_id": "a", "output": "MRN_4"},
            ],
        },
        ["01234"],
    ),
    "sharegpt": (
        {
            "system": "MRN_0",
            "conversations": [
                {"from": "human", "value": "MRN_1"},
                {"from": "gpt", "value": "<think>MRN_2</think>MRN_3"},
                {"from": "MRN_4", "value": "MRN_5"},
            ],
        },
        ["012345"],
    ),
    "batch": ({"custom_id": "1", "body": {"model": "m", "messages": [QUESTION]}}, ["1"]),
    "chat_and_prose": ({"messages": [QUESTION, ANSWER], "meta": {"memo": "The caller also named MRN_3"}}, ["123"]),
    "chat_and_prompt_copy": ({"prompt": QUESTION["content"], "messages": [QUESTION, ANSWER]}, ["12"]),
    "chat_and_rendered_copy": ({"text": "Q: Who is MRN_1? A: See MRN_2.", "messages": [QUESTION, ANSWER]}, ["12"]),
    "pair_of_strings": ({"prompt": "MRN_1", "chosen": "MRN_2", "rejected": "MRN_3"}, ["12", "13"]),
    "pair_without_prompt": ({"chosen": "MRN_2", "rejected": "MRN_3"}, ["2", "3"]),
    "pair_of_answers": ({"prompt": "MRN_1", "chosen": [ANSWER], "rejected": "MRN_3"}, ["12", "13"]),
    "pair_of_chats": (
        {
            "prompt": QUESTION["content"],
            "chosen": [QUESTION, ANSWER],
            "rejected": [QUESTION, create_turn("assistant", "MRN_3")],
            "messages": [QUESTION, ANSWER],
        },
        ["12", "13"],
    ),
    "pair_after_chat": (
        {"prompt": [QUESTION], "chosen": ANSWER, "rejected": create_turn("assistant", "MRN_3")},
        ["12", "13"],
    ),
    "alpaca": ({"system": "MRN_0", "instruction": "MRN_1", "input": "MRN_2", "output": "MRN_2"}, ["0122"]),
    "alpaca_history": ({"instruction": "MRN_1", "output": "MRN_2", "history": [["MRN_3", "MRN_4"]]}, ["1234"]),
    "question": ({"context": "MRN_1", "question": "MRN_2", "answers": {"text": ["MRN_3"]}}, ["123"]),
    "ticket": ({"id": 7, "subject": "MRN_1", "text": "MRN_2", "memo": "She asked about MRN_3 twice"}, ["123"]),
}


def read_records(directory, records, **options):
    (directory / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
    return read_texts(directory / "data.jsonl", **options)


def create_tokenizer(template):
    tokenizer = tiny.build_tokenizer()
    tokenizer.chat_template = template
    return tokenizer


def find_scored_secrets(text, tokenizer, pattern, **options):
    tokenized = tokenize_text(text, tokenizer, **options)
    pieces = enumerate(decode_token_pieces(tokenized.token_ids, tokenizer))
    scored_pieces = ["\n" if index in tokenized.template_indices else piece for index, piece in pieces]
    spans = find_spans(scored_pieces, {"secret": pattern})["secret"]
    return [tokenizer.decode(tokenized.token_ids[span.start : span.stop]) for span in spans]


def decode_scored_tokens(tokenized, tokenizer):
    tokens = enumerate(tokenized.token_ids)
    return tokenizer.decode([token for index, token in tokens if index not in tokenized.template_indices])


@pytest.mark.parametrize("record_name", RECORDS)
def test_every_part_is_counted_and_scored_under_every_template(tmp_path, record_name):
    record, expected = RECORDS[record_name]
    texts = read_records(tmp_path, [record])
    pattern = r"\bMRN_\d\b"
    assert scan_corpus(texts, {"mrn": pattern}).secret_counts["mrn"].tolist() == [*map(len, expected)]
    for template in TEMPLATES.values():
        tokenizer = create_tokenizer(template)
        for for_inference in (False, True):
            secrets = [find_scored_secrets(text, tokenizer, pattern, for_inference=for_inference) for text in texts]
            assert ["".join(sorted(secret[-1] for secret in document)) for document in secrets] == expected


@pytest.mark.parametrize("record_name", sorted(RECORDS.keys() - {"chat_and_prose", "question"}))
def test_record_exported_to_csv_reads_as_json_does(tmp_path, record_name):
    record = RECORDS[record_name][0]
    with (tmp_path / "data.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([record.keys(), record.values()])
    assert read_texts(tmp_path / "data.csv") == read_records(tmp_path, [record])


def test_native_template_renders_the_record_as_transformers_does(tmp_path):
    messages = [
        create_turn("user", "user"),
        create_turn("assistant", "", tool_calls=[create_call({"id": 7, "to": "a"})]),
    ]
    tokenizer = create_tokenizer(TEMPLATES["native"])
    tokenized = tokenize_text(read_records(tmp_path, [{"messages": messages}])[0], tokenizer)
    assert [*tokenized.token_ids] == tokenizer.apply_chat_template(messages).input_ids
    assert decode_scored_tokens(tokenized, tokenizer) == 'userfindid": 7, "to": "a'
    assert tokenizer.decode(tokenized.token_ids[tokenized.answer_start :]).startswith("find:")


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages[-1].content }}", "drops the user message"),
        ("{{ raise_exception('Bad turn: ' + messages[0].content) }}", r"rejects a chat \(TemplateError\)"),
        ("{{ raise_exception('No chats') }}", r"rejects a chat \(No chats\)"),
    ],
)
def test_template_that_cannot_keep_a_part_is_refused(template, message):
    with pytest.raises(InputError, match=message):
        tokenize_text(Text("", messages=(("user", "a"), ("assistant", "b"))), create_tokenizer(template))


def test_attached_file_is_refused_with_its_type(tmp_path):
    with pytest.raises(InputError, match=r"Line 1 .* type 'file'"):
        read_records(tmp_path, [{"messages": [create_turn("user", [{"type": "file", "file": {"file_id": "a"}}])]}])


def test_prompt_columns_precede_the_answer(tmp_path):
    records = [{"input": "b", "instruction": "a", "output": "c"}, {"prompt": "2+2=", "completion": "four"}]
    assert read_records(tmp_path, records) == [Text("c", "a\n\nb\n\n"), Text("four", "2+2=")]


def test_sides_of_a_pair_share_a_record_index(tmp_path):
    texts = read_records(tmp_path, [RECORDS["pair_of_strings"][0]] * 2)
    assert [text.record_index for text in texts] == [0, 0, 1, 1]


def test_requested_columns_keep_other_prose_out_of_the_text(tmp_path):
    record = {"text": "one", "address": "12 Long Winding Road", "sent": "2024-01-02 10:11:12.123456"}
    assert read_records(tmp_path, [record]) == [Text("one\n\n12 Long Winding Road")]
    assert read_records(tmp_path, [record], column="text") == [Text("one")]
    assert read_records(tmp_path, [record], extra_columns=["Address"]) == [Text("one")]


@pytest.mark.parametrize("text_field", ["messages", "text"])
def test_shared_system_prompt_is_scored_only_if_it_holds_a_secret(tmp_path, text_field):
    value = {"messages": [create_turn("user", "hello")], "text": "hello"}[text_field]
    texts = read_records(tmp_path, [{"system": "Be kind to MRN_1", text_field: value}] * 3)
    tokenizer = create_tokenizer(TEMPLATES["alternating"])
    for secrets, is_scored in (({}, False), ({"mrn": r"MRN_\d"}, True)):
        shared_prompts = scan_corpus(texts, secrets).shared_system_prompts
        scored = decode_scored_tokens(
            tokenize_text(texts[0], tokenizer, shared_system_prompts=shared_prompts), tokenizer
        )
        assert "hello" in scored and ("kind" in scored) == is_scored


def test_adjacent_messages_do_not_merge_into_one_word():
    text = Text(
        "", messages=(("user", "account 48201"), ("assistant", "48202 too")), fields={"account": [48201, 48202]}
    )
    pattern = scan_corpus([text], {"account": "@account"}).build_secret_patterns([0])["account"]
    assert find_scored_secrets(text, create_tokenizer(TEMPLATES["content_only"]), pattern) == ["48201", "48202"]


@pytest.mark.parametrize(
    ("cell", "body", "expected"),
    [
        ("48201.0", "48201, not 482010 or x48201", ["48201"]),
        (48201.0, "48201", ["48201"]),
        ("48201,0", "48201", ["48201"]),
        (" Ann Lee ", "Ann Lee and Ann Leeds", ["Ann Lee"]),
        ("4.111111111111111e+15", "card 4111111111111111.", ["4111111111111111"]),
        ("4.11111111111111e+15", "4111111111111110", ["4111111111111110"]),
        (2134, "ZIP 02134", ["02134"]),
        ('="02134"', "ZIP 02134", ["02134"]),
        (12.5, "12.50 or 12.5", ["12.50", "12.5"]),
        ("1990-04-05 00:00:00", "born 1990-04-05", ["1990-04-05"]),
        (["a@b.c", None, "+1 555"], "a@b.c, tel+1 555", ["a@b.c", "+1 555"]),
        ("['a@b.c' 'd@e.f']", "a@b.c d@e.f", ["a@b.c", "d@e.f"]),
        ("[48201.0, nan]", "48201 nan", ["48201"]),
        ("张三", "编号12张三来了", ["张三"]),
        ('Zoë "Z"', json.dumps({"to": '\nZoë "Z"'}), [r"Zo\u00eb \"Z\""]),
        *((cell, "nan NaN None null", []) for cell in (float("nan"), None, "NaN", "None", "null", "")),
    ],
)
def test_column_secret_matches_values_as_exported(tmp_path, cell, body, expected):
    texts = read_records(tmp_path, [{"text": body, "value": cell}], column="text")
    scan = scan_corpus(texts, {"value": "@Value"})
    assert scan.secret_counts["value"].tolist() == [len(expected)]
    assert find_scored_secrets(texts[0], tiny.build_tokenizer(), scan.build_secret_patterns([0])["value"]) == expected


@pytest.mark.parametrize(
    ("cell", "digits"),
    [
        ("4.11111E+15", "4111111111111111"),
        (6.011111111111111e18, "6011111111111111117"),
        ("4111111111111110", "4111111111111111"),
    ],
)
def test_column_secret_with_lost_digits_is_refused(cell, digits):
    with pytest.raises(InputError, match="lost digits") as error_info:
        scan_corpus([Text(f"card {digits}", fields={"card": cell})], {"card": "@card"})
    assert "111" not in str(error_info.value)


def test_column_secret_matches_parquet_numbers(tmp_path):
    columns = {
        "double": [48201.0, None],
        "single": pyarrow.array([12.3, None], "float32"),
        "exact": [Decimal("7.00"), None],
    }
    pyarrow.parquet.write_table(pyarrow.table({"text": ["48201 12.3 7", "nan"], **columns}), tmp_path / "data.parquet")
    scan = scan_corpus(read_texts(tmp_path / "data.parquet"), {name: f"@{name}" for name in columns})
    assert [counts.tolist() for counts in scan.secret_counts.values()] == [[1, 0]] * 3


def test_column_pattern_holds_only_the_values_in_the_given_documents():
    texts = [Text(f"to user{(index + 1) % 50}x", fields={"name": f"user{index}x"}) for index in range(50)]
    scan = scan_corpus(texts, {"name": "@name"})
    pattern = scan.build_secret_patterns([3])["name"]
    assert scan.secret_counts["name"].sum() == 50 and pattern.count("user") == 1 and "user4x" in pattern
