"""A GGUF file as a Hugging Face model directory. Dequantizing is slow, so the directory is cached."""

import hashlib
import shutil
import struct
from pathlib import Path

import torch
from filelock import FileLock
from transformers import AutoModelForCausalLM, AutoTokenizer, GgufConfig, PreTrainedConfig

from splitaudit.common.errors import InputError, get_first_line
from splitaudit.common.extras import require_extra
from splitaudit.common.files import create_private_directory, get_cache_directory, hash_file_metadata
from splitaudit.common.scratch import create_staging_directory


def is_gguf_file(name: str) -> bool:
    return name.lower().endswith(".gguf") and not Path(name).is_dir()


def convert_gguf_file(path: Path) -> Path:
    """Return a directory with the tokenizer of the file `path`, and its dequantized weights in bfloat16.

    Raises:
        InputError: The file is missing, damaged or incomplete, or transformers lacks its architecture.
    """
    if not path.is_file():
        raise InputError(f"There is no file {path}. Give the path of a downloaded GGUF file.")
    path = path.absolute()
    parent = create_private_directory(get_cache_directory() / "gguf")
    prefix = hashlib.sha256(bytes(path.resolve())).hexdigest()[:16]
    directory = parent / f"{prefix}-{hash_file_metadata([path])[:16]}"
    with FileLock(parent / f"{prefix}.lock"):
        if not directory.exists():
            require_extra("gguf", "A GGUF file")
            for stale_directory in parent.glob(f"{prefix}-*"):
                shutil.rmtree(stale_directory)
            with create_staging_directory(parent) as staging_directory:
                try:
                    _write_model_directory(path, staging_directory / "model")
                except InputError:
                    raise
                except (ValueError, LookupError, TypeError, NotImplementedError, struct.error) as error:
                    raise InputError(
                        f"Cannot read {path}: {get_first_line(error).rstrip('.')}. Give a whole GGUF file of a causal "
                        "model whose architecture transformers can load."
                    ) from error
                (staging_directory / "model").rename(directory)
    return directory


def _write_model_directory(path: Path, directory: Path) -> None:
    from gguf import GGUFReader

    reader = GGUFReader(path)
    if (shard_count := reader.get_field("split.count")) and shard_count.contents() > 1:
        raise InputError(f"{path} is one shard of a model. Join the shards with `llama-gguf-split --merge`.")
    model, loading_info = AutoModelForCausalLM.from_pretrained(
        path.parent,
        gguf_file=path.name,
        dtype=torch.bfloat16,
        quantization_config=GgufConfig(dequantize=True),
        output_loading_info=True,
        trust_remote_code=False,
    )
    if loading_info["missing_keys"]:
        raise ValueError(f"it lacks weights such as {min(loading_info['missing_keys'])}")
    for tensor in reader.tensors:
        if tensor.name == "rope_freqs.weight":
            _set_rotary_factors(model.config, tensor.data.tolist())
    # transformers refuses to save a model that has a quantizer, although its weights are plain tensors.
    model.hf_quantizer = None
    vars(model.config).pop("quantization_config", None)
    model.save_pretrained(directory)
    AutoTokenizer.from_pretrained(path.parent, gguf_file=path.name, trust_remote_code=False).save_pretrained(directory)


def _set_rotary_factors(config: PreTrainedConfig, factors: list[float]) -> None:
    """Llama 3.1 and later divide each rotary frequency by a stored factor, which transformers does not read."""
    config.rope_parameters |= {
        "rope_type": "longrope",
        "short_factor": factors,
        "long_factor": factors,
        "factor": 1.0,
        "attention_factor": 1.0,
        "original_max_position_embeddings": config.max_position_embeddings,
    }
