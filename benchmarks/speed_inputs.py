"""Write inputs for speed.py in the working directory: code.jsonl, and captures of its activations."""

import argparse
from pathlib import Path

import corpora
import torch
from transformers import AutoModel, AutoTokenizer

import splitaudit


@torch.no_grad()
def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="+", metavar="DOCUMENTSxLENGTH", help="each capture's size, and its name")
    parser.add_argument("--model", required=True)
    parser.add_argument("--cut", type=int, required=True)
    options = parser.parse_args(arguments)
    texts = corpora.sample_python_source(7, 2500)
    corpora.write_json_lines(texts, Path("code.jsonl"))
    sequences = AutoTokenizer.from_pretrained(options.model)(texts).input_ids
    token_ids = torch.tensor([token for ids in sequences for token in ids])
    model = AutoModel.from_pretrained(options.model)
    for shape in options.shapes:
        document_count, length = map(int, shape.split("x"))
        with splitaudit.record(shape, model=options.model, cut=options.cut, mode="inference") as capture:
            for batch in token_ids[: document_count * length].view(-1, length).split(8):
                activation = model(batch, output_hidden_states=True).hidden_states[options.cut]
                capture.add(activation=activation, input_ids=batch)
        print(f"Recorded {shape}.")


if __name__ == "__main__":
    main()
