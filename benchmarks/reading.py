"""Peak memory and time to read a large data file and scan it for secrets, for each format.

Usage: python benchmarks/reading.py WORDS_FILE [--megabytes 500] [--formats jsonl json csv txt parquet]
The records are random words of WORDS_FILE, with a distinct account number in each.
"""

import argparse
import csv
import json
import tempfile
import time
from itertools import count
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
from markdown_table import print_header, print_row
from processes import run_module

from splitaudit.corpus.reading import read_texts
from splitaudit.corpus.scanning import scan_corpus

FORMATS = ("jsonl", "json", "csv", "txt", "parquet")
RECORDS_PER_BATCH = 10_000


def generate_batches(words, word_count):
    generator = np.random.default_rng(0)
    for start in count(10**9, RECORDS_PER_BATCH):
        rows = words[generator.integers(len(words), size=(RECORDS_PER_BATCH, word_count))].tolist()
        yield [
            {"text": f"Account {account} says {' '.join(row)}", "account": account}
            for account, row in enumerate(rows, start)
        ]


def write_data_file(path, batches, byte_count):
    """Write whole batches until the file has `byte_count` bytes."""
    if path.suffix == ".parquet":
        schema = pyarrow.schema({"text": pyarrow.string(), "account": pyarrow.int64()})
        with pyarrow.parquet.ParquetWriter(path, schema) as writer:
            while path.stat().st_size < byte_count:
                writer.write_table(pyarrow.Table.from_pylist(next(batches), schema))
        return
    with path.open("w", encoding="utf-8", newline="") as file:
        file.write({".csv": "text,account\n", ".json": "["}.get(path.suffix, ""))
        separator = ""
        while file.tell() < byte_count:
            records = next(batches)
            if path.suffix == ".csv":
                csv.writer(file).writerows(record.values() for record in records)
            elif path.suffix == ".json":
                file.write(separator + ",".join(map(json.dumps, records)))
                separator = ","
            else:
                lines = map(json.dumps, records) if path.suffix == ".jsonl" else (row["text"] for row in records)
                file.writelines(f"{line}\n" for line in lines)
        file.write("]" if path.suffix == ".json" else "")


def read_memory_status(name):
    """Return a field of Linux's /proc/self/status in bytes."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * int(next(line.split()[1] for line in lines if line.startswith(f"{name}:")))


def measure_reading(path):
    baseline_bytes = read_memory_status("VmRSS")
    start_time = time.process_time()
    texts = read_texts(path)
    read_time = time.process_time()
    scan = scan_corpus(texts, {"account": r"\b\d{10}\b" if path.suffix == ".txt" else "@account"})
    assert scan.secret_counts["account"].min() >= 1
    durations = (f"{read_time - start_time:.0f}", f"{time.process_time() - read_time:.0f}")
    peak_bytes = read_memory_status("VmHWM") - baseline_bytes
    file_bytes = path.stat().st_size
    memory = (f"{peak_bytes / 1e6:.0f}", f"{peak_bytes / file_bytes:.2f}")
    print_row(path.suffix, f"{file_bytes / 1e6:.0f}", f"{len(texts):,}", *memory, *durations)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("--megabytes", type=float, default=500)
    parser.add_argument("--words", type=int, default=90, help="words in each record")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--measure", action="store_true", help="measure PATH itself, in this process")
    parser.add_argument("--in-process", action="store_true", help="a smoke test, whose measurements are not valid")
    options = parser.parse_args(arguments)
    if options.measure:
        measure_reading(options.path)
        return
    words = np.array(options.path.read_text(encoding="utf-8").split(), dtype=object)
    memory_headings = ("peak RSS over baseline (MB)", "ratio")
    print_header("format", "file (MB)", "documents", *memory_headings, "read (CPU s)", "scan (CPU s)")
    for format_name in options.formats:
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, f"data.{format_name}")
            write_data_file(path, generate_batches(words, options.words), options.megabytes * 10**6)
            # A new process, as the peak memory of a process never decreases.
            print(run_module("reading", "--measure", path, in_process=options.in_process).output, end="", flush=True)


if __name__ == "__main__":
    main()
