"""Read the files that a sweep writes."""

import csv


def read_csv_rows(output_directory, name="results.csv"):
    with (output_directory / name).open(newline="") as file:
        return list(csv.DictReader(file))
