"""The tensors of other runtimes: llama.cpp as it runs, and exported files."""
