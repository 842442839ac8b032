"""The secrets policy: its audits, the detector's misses on names, and its error rate. See docs/results.md."""

import argparse
import json
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from chats import time_audit
from markdown_table import print_header, print_row
from transformers import AutoTokenizer

from splitaudit.audit.secret_scan import scan_defended_texts
from splitaudit.capture.truth import GroundTruth
from splitaudit.corpus.partition import Partitioner, SequenceFormat
from splitaudit.corpus.reading import Text
from splitaudit.corpus.scanning import scan_corpus
from splitaudit.corpus.synthetic import generate_support_chats
from splitaudit.defenses.pipeline import DefensePipeline
from splitaudit.results.schema import Measurements, SecretScan
from splitaudit.results.scores import ChannelResult
from splitaudit.scoring.reconstruction import ReconstructionScorer
from splitaudit.scoring.secrets import add_scan_gates
from splitaudit.scoring.thresholds import Thresholds
from splitaudit.scoring.verdict import compute_verdict

LOCALES = ("en_US", "de_DE", "es_MX", "pl_PL", "tr_TR", "en_IN", "vi_VN", "ru_RU", "zh_CN")
VERDICTS = ("pass", "inconclusive", "fail")


def write_chats(path, count, seed):
    chats = generate_support_chats(count, seed)
    path.write_text("\n".join(map(json.dumps, chats)), encoding="utf-8")
    return path


def measure_audits(options):
    """Each audit is a new process. The first only fills the attack's cache."""
    print_header("audit", "chats", "verdict", "secrets read", "other text, %", "added nats", "seconds")
    with TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        system = ["--model", options.model, "--cut", options.cut, "--mode", "inference"]
        system += ["--secret", "email=@email", "--secret", "card=@card"]
        pseudonyms = ["--policy", "secrets", "--defense", options.defense]
        cases = {
            "warm-up": (options.chats // 10, ["--only", "forward"]),
            "text policy, no defense": (options.chats // 10, []),
            "no defense": (options.chats, ["--policy", "secrets"]),
            "pseudonyms": (options.chats, pseudonyms),
            "pseudonyms, and an unknown kind": (options.chats, [*pseudonyms, "--secret", r"order=r-\d{5}"]),
        }
        for index, (label, (count, flags)) in enumerate(cases.items()):
            data = write_chats(directory / f"{count}.jsonl", count, options.seed)
            seconds, report = time_audit([*system, "--data", data, *flags], directory / str(index))
            secrets = (
                f"{name} {counts['recovered']} of {counts['tested']}" for name, counts in report["secrets"].items()
            )
            added_loss = f"{report['price']['added_loss']:+.2f}" if report["price"] else ""
            other_text = f"{100 * report['other_text_read']:.1f}"
            print_row(label, count, report["verdict"], ", ".join(secrets), other_text, added_loss, f"{seconds:.0f}")


def measure_name_misses(options):
    """A name counts as missed if any of its letters is left in the English sentence around it."""
    print_header("names", "missed", "of")
    tokenizer, defenses = AutoTokenizer.from_pretrained(options.model), DefensePipeline([options.defense])
    for locale in options.locales:
        chats = generate_support_chats(options.names, options.seed, locale)
        texts = [Text(chat["messages"][0]["content"], fields={"name": chat["name"]}) for chat in chats]
        partitioner = Partitioner(texts, tokenizer, scan_corpus(texts, {"name": "@name"}), SequenceFormat(4096), 0)
        scan = scan_defended_texts(partitioner, defenses)["name"]
        print_row(locale, scan.survived, scan.checked)


def simulate_verdict(generator, tokenizer, document_count, leak_rate, evidence):
    """The scores and the verdict are the product's. Which secrets leak is drawn, and the attack is simulated."""
    is_leaked = generator.random(document_count) < leak_rate
    thresholds = Thresholds(Thresholds.from_limits().limits | {"code": 1.0})
    scored_count = document_count if evidence == "attack" else 20
    texts, decoys = ([f"code {code} ok" for code in generator.integers(10**7, 10**8, scored_count)] for _ in range(2))
    token_ids, decoy_ids = ([*map(np.array, tokenizer(values).input_ids)] for values in (texts, decoys))
    truths = [GroundTruth(ids, ids >= 0, ids >= 0, np.arange(len(ids))) for ids in token_ids]
    guesses = [
        ids if leaks else np.resize(decoy, len(ids))
        for ids, decoy, leaks in zip(token_ids, decoy_ids, is_leaked, strict=False)
    ]
    reading = ReconstructionScorer(truths, tokenizer, secrets={"code": r"\d{8}"}).score_attack(
        "simulated", guesses, thresholds
    )
    reading.traffic = "simulated"
    scan = SecretScan(is_conclusive=True, checked=document_count, survived=is_leaked.sum(), documents=document_count)
    measurements = Measurements(
        channels={"forward": ChannelResult(status="measured", readings=[reading])},
        findings=[],
        price=None,
        secrets_present={"code": document_count},
        secret_scans=add_scan_gates({"code": scan}, thresholds) if evidence == "scan" else {},
    )
    return compute_verdict(measurements, {}, "secrets")[2]


def measure_error_rates(options):
    """The sizes are just above those at which a system with no leak passes, where a leak is likeliest to be missed."""
    print_header("evidence", "documents", "leak, points", *VERDICTS)
    tokenizer, generator = AutoTokenizer.from_pretrained(options.model), np.random.default_rng(options.seed)
    for evidence, document_count in (("scan", 400), ("attack", 800)):
        for leak_rate, count in ((0, options.audits // 10), (0.02, options.audits)):
            verdicts = [
                simulate_verdict(generator, tokenizer, document_count, leak_rate, evidence) for _ in range(count)
            ]
            print_row(evidence, document_count, f"{100 * leak_rate:g}", *map(verdicts.count, VERDICTS))


PARTS = {"audits": measure_audits, "names": measure_name_misses, "errors": measure_error_rates}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=[*PARTS], choices=[*PARTS])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--cut", default="4:26")
    parser.add_argument("--defense", default="pseudonymize")
    parser.add_argument("--chats", type=int, default=3000)
    parser.add_argument("--locales", nargs="+", default=LOCALES)
    parser.add_argument("--names", type=int, default=100, help="for each locale")
    parser.add_argument("--audits", type=int, default=200, help="simulated audits of a leaking system")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args(arguments)
    for part in options.parts:
        PARTS[part](options)


if __name__ == "__main__":
    main()
