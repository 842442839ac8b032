"""Write inputs for speed.py: a model with a very large vocabulary, and a capture larger than its reader's memory."""

import argparse
from pathlib import Path

import corpora
import torch
from transformers import AutoTokenizer, Qwen3Config, Qwen3ForCausalLM

import splitaudit


def save_random_model(directory, tokenizer, vocabulary_size, width):
    """Save and return a model with thin blocks, as only the sizes of rows and logits affect the measurement."""
    block_sizes = {"num_hidden_layers": 3, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
    config = Qwen3Config(vocab_size=vocabulary_size, hidden_size=width, intermediate_size=128, **block_sizes)
    model = Qwen3ForCausalLM(config)
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return model


@torch.no_grad()
def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="distilbert/distilgpt2")
    parser.add_argument("--vocabulary-size", type=int, default=151_936)
    parser.add_argument("--documents", type=int, default=8192, help="sequences in the capture")
    parser.add_argument("--length", type=int, default=128, help="tokens per sequence")
    parser.add_argument("--width", type=int, default=1024, help="the capture's hidden size")
    options = parser.parse_args(arguments)
    torch.manual_seed(0)
    texts = corpora.sample_python_source(7, 2500)
    tokenizer = AutoTokenizer.from_pretrained(options.tokenizer)
    save_random_model("large-vocabulary-model", tokenizer, options.vocabulary_size, 128)
    small_tokenizer = tokenizer.train_new_from_iterator(texts, 300)
    model = save_random_model("wide-model", small_tokenizer, len(small_tokenizer), options.width).model
    token_ids = torch.tensor([token for ids in small_tokenizer(texts).input_ids for token in ids])
    starts = torch.randperm(len(token_ids) - options.length)[: options.documents]
    with splitaudit.record("large.capture", model="wide-model", cut=1, mode="inference") as capture:
        for batch in token_ids[starts[:, None] + torch.arange(options.length)].split(16):
            capture.add(activation=model(batch, output_hidden_states=True).hidden_states[1], input_ids=batch)
    byte_count = sum(path.stat().st_size for path in Path("large.capture").rglob("*"))
    print(f"a capture of {byte_count / 2**30:.1f} GiB")


if __name__ == "__main__":
    main()
