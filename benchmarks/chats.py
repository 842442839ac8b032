"""Time the default inference audit of long chats. See docs/results.md."""

import argparse
import json
import random
from pathlib import Path
from tempfile import TemporaryDirectory

from faker import Faker
from markdown_table import print_header, print_row
from processes import VERDICT_EXIT_CODES, run_module

SYSTEM_PROMPT = (
    "You are the support assistant of an online bookshop. Answer briefly and politely, use only what the customer "
    "has told you, and pass the conversation to a person when you are not sure."
)
ROLES = ("user", "assistant", "user", "assistant")


def write_chats(wikitext_path, output_path, chat_count, words_per_turn, seed):
    """Write chats of four turns. Each has a synthetic name, email and card number in its last user turn."""
    paragraphs = [line.split() for line in wikitext_path.read_text(encoding="utf-8").splitlines()]
    turns = [" ".join(words[:words_per_turn]) for words in paragraphs if len(words) >= words_per_turn]
    generator = random.Random(seed)
    faker = Faker("en_US")
    faker.seed_instance(seed)
    with output_path.open("w", encoding="utf-8") as file:
        for _ in range(chat_count):
            card = faker.credit_card_number("visa16")
            contents = generator.sample(turns, len(ROLES))
            contents[2] += f" My name is {faker.name()}, my email is {faker.safe_email()} and my card is {card}."
            messages = [{"role": "system", "content": SYSTEM_PROMPT}]
            messages += [{"role": role, "content": text} for role, text in zip(ROLES, contents, strict=True)]
            print(json.dumps({"messages": messages, "card": card}), file=file)


def time_audit(audit_arguments, output_directory, source_directory=None):
    """Return the wall time in seconds, and report.json."""
    arguments = "audit", *audit_arguments, "--out", output_directory
    run = run_module("splitaudit", *arguments, exit_codes=VERDICT_EXIT_CODES, source_directory=source_directory)
    return run.seconds, json.loads((output_directory / "report.json").read_bytes())


def print_result(label, seconds, report):
    rates_by_reading = [reading["recovered"] for reading in report["channels"]["forward"]["readings"]]
    cells = []
    for metric in ("tokens", "card"):
        rates = [reading_rates[metric] for reading_rates in rates_by_reading if metric in reading_rates]
        cells.append(f"{sum(rate['hits'] for rate in rates):,} of {sum(rate['total'] for rate in rates):,}")
    print_row(label, report["verdict"], *cells, f"{seconds:.0f}")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="WikiText-2, one paragraph on each line.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--cut", default="4:26")
    parser.add_argument("--chats", type=int, default=300)
    parser.add_argument("--words-per-turn", type=int, default=55, help="The default gives chats of about 400 tokens.")
    parser.add_argument("--seed", type=int, default=0, help="Seeds the generation of the chats.")
    parser.add_argument("--only", help="The channels to measure. By default, all.")
    options = parser.parse_args(arguments)
    print_header("audit", "verdict", "tokens", "cards", "seconds")
    with TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        write_chats(options.data, directory / "chats.jsonl", options.chats, options.words_per_turn, options.seed)
        audit_arguments = ["--model", options.model, "--data", directory / "chats.jsonl", "--cut", options.cut]
        audit_arguments += ["--mode", "inference", "--secret", "card=@card"]
        if options.only:
            audit_arguments += ["--only", options.only]
        print_result("default", *time_audit(audit_arguments, directory / "default"))


if __name__ == "__main__":
    main()
