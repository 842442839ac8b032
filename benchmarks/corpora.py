"""The benchmarks' text. All but WikiText is generated, or taken from the Python installation."""

import json
import random
import re
import sysconfig
from importlib.metadata import distributions
from pathlib import Path
from pydoc_data.topics import topics

import torch
from faker import Faker
from transformers import AutoModelForCausalLM, AutoTokenizer

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT_BATCH_SIZE = 256
PARAGRAPHS_PER_LONG_DOCUMENT = 30
# A block may tokenize differently after decoding, so it gets these extra tokens.
BLOCK_MARGIN = 4


def read_wikitext(path):
    """Return the paragraphs, without headings."""
    lines = (line.strip() for line in Path(path).read_text(encoding="utf-8").splitlines())
    return [line for line in lines if line and not line.startswith("=")]


def sample_python_source(seed, count=1000):
    """Return `count` windows of 10 lines from the Python standard library."""
    windows = []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        lines = path.read_text(encoding="utf-8").splitlines(keepends=True)
        windows += ["".join(lines[start : start + 10]) for start in range(0, len(lines), 40)]
    return random.Random(seed).sample(windows, count)


def sample_c_headers(seed, count=1000):
    """Return `count` windows of 10 lines from the C++ headers of torch's `c10` library."""
    windows = []
    for path in sorted(Path(torch.__file__).with_name("include").glob("c10/**/*.h")):
        lines = path.read_text(encoding="utf-8").splitlines(keepends=True)
        windows += ["".join(lines[start : start + 10]) for start in range(10, len(lines), 10)]
    return random.Random(seed).sample(windows, count)


def read_language_reference():
    """Return the paragraphs of the Python language reference."""
    return _split_paragraphs(topics.values())


def read_package_descriptions():
    """Return the paragraphs of the installed packages' READMEs."""
    return _split_paragraphs(package.metadata.json.get("description", "") for package in distributions())


def read_licenses():
    """Return the paragraphs of the installed packages' license files."""
    paths = [path for package in distributions() for path in package.files or () if path.name.startswith("LICENSE")]
    return _split_paragraphs(path.locate().read_text(encoding="utf-8", errors="replace") for path in paths)


def generate_chats(seed):
    """Return synthetic questions with answers that `CHAT_MODEL` writes."""
    faker = _create_faker("en_US", seed)
    question_factories = [
        lambda: f"hey whats it like being a {faker.job().lower()}??",
        lambda: f"Write to {faker.name()} that I'm late.",
        lambda: f"any tips for {faker.country()} in {faker.month_name()} :)",
        lambda: f'What does "{faker.bs()}" mean?',
    ]
    questions = [question_factories[index % 4]() for index in range(512)]
    tokenizer = AutoTokenizer.from_pretrained(CHAT_MODEL, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(CHAT_MODEL)
    prompts = [f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n" for question in questions]
    torch.manual_seed(seed)
    answers = []
    for start in range(0, len(prompts), CHAT_BATCH_SIZE):
        batch = tokenizer(prompts[start : start + CHAT_BATCH_SIZE], return_tensors="pt", padding=True)
        answer_ids = model.generate(**batch, do_sample=True, max_new_tokens=24)[:, batch.input_ids.shape[1] :]
        answers += tokenizer.batch_decode(answer_ids, skip_special_tokens=True)
    return [f"Human: {question}\n\nBot: {answer}" for question, answer in zip(questions, answers, strict=True)]


def generate_invoices(seed):
    faker = _create_faker("en_GB", seed)
    template = "INVOICE;no=??-#####;payer={{name}};iban={{iban}};due={{date}};total=%###.##;ref={{ean8}}"
    return [faker.parse(faker.bothify(template)) for _ in range(600)]


def generate_multilingual_text(seed):
    """Return random sentences in Greek, Arabic, Hebrew, Thai, Japanese, Chinese, Russian and Armenian."""
    locales = ("el_GR", "ar_AA", "he_IL", "th_TH", "ja_JP", "zh_CN", "ru_RU", "hy_AM")
    fakers = [_create_faker(locale, seed) for locale in locales]
    return [faker.paragraph(nb_sentences=5) for _ in range(80) for faker in fakers]


TEXT_GENERATORS = {
    "code": sample_python_source,
    "chat": generate_chats,
    "records": generate_invoices,
    "scripts": generate_multilingual_text,
    "reference": lambda _: read_language_reference(),
    "headers": sample_c_headers,
    "readmes": lambda _: read_package_descriptions(),
    "licenses": lambda _: read_licenses(),
}
# Real texts. Choose settings only on the tuning texts, with seeds of 10 and above.
TUNING_TEXTS = ("wikitext", "code", "reference")
HELD_OUT_TEXTS = ("headers", "readmes", "licenses")
TEXT_KINDS = ("wikitext", *TEXT_GENERATORS)


def load_texts(text_kind, seed, wikitext_path):
    """Return the texts of one of `TEXT_KINDS`."""
    return read_wikitext(wikitext_path) if text_kind == "wikitext" else TEXT_GENERATORS[text_kind](seed)


def add_sample_options(parser):
    """Add the options that `sample_documents` reads. Their defaults are the reference cell of docs/results.md."""
    parser.add_argument("--length", type=int, default=32, help="tokens per document")
    parser.add_argument("--public-documents", type=int, default=32, help="the public text of ridge-beam")
    parser.add_argument("--training-documents", type=int, default=128, help="also the number of training steps")
    parser.add_argument("--evaluation-documents", type=int, default=256)


def sample_documents(texts, tokenizer, seed, options):
    """Sample distinct prefixes of `options.length` tokens, from the texts that have that many.

    Returns:
        The public, training and evaluation token ids, each `[document_count, length]`.
    """
    length = options.length
    counts = [options.public_documents, options.training_documents, options.evaluation_documents]
    sequences = tokenizer(texts, verbose=False).input_ids
    prefixes = list(dict.fromkeys(tuple(ids[:length]) for ids in sequences if len(ids) >= length))
    return torch.tensor(random.Random(seed).sample(prefixes, sum(counts))).split(counts)


def sample_long_documents(texts, tokenizer, seed, length, token_count):
    """Return `[token_count // length, length]` token ids, each row from consecutive paragraphs."""
    starts = range(0, len(texts), PARAGRAPHS_PER_LONG_DOCUMENT)
    passages = ["\n".join(texts[start : start + PARAGRAPHS_PER_LONG_DOCUMENT]) for start in starts]
    prefixes = [ids[:length] for ids in tokenizer(passages, verbose=False).input_ids if len(ids) >= length]
    return torch.tensor(random.Random(seed).sample(prefixes, token_count // length))


def write_blocks(texts, tokenizer, block_count, length, path):
    """Join the texts, and write `block_count` distinct blocks of at least `length` tokens as JSON Lines."""
    sequences = tokenizer([" " + text for text in texts], verbose=False).input_ids
    token_ids = [token for ids in sequences for token in ids]
    stride = length + BLOCK_MARGIN
    blocks = [tokenizer.decode(token_ids[start : start + stride]) for start in range(0, len(token_ids), stride)]
    full_blocks = [block for block in dict.fromkeys(blocks) if len(tokenizer(block).input_ids) >= length]
    write_json_lines(random.Random(0).sample(full_blocks, block_count), path)


def write_json_lines(texts, path):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def _split_paragraphs(texts):
    """Return the distinct paragraphs in sorted order, each unwrapped to one line."""
    return sorted({" ".join(paragraph.split()) for text in texts for paragraph in re.split(r"\n\s*\n", text)} - {""})


def _create_faker(locale, seed):
    faker = Faker(locale)
    faker.seed_instance(seed)
    return faker
