"""Audit, train and generate with a tiny random model of every causal family in the installed transformers.

python benchmarks/families.py [FAMILY ...]
"""

import argparse
import copy
import re
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import torch
from markdown_table import print_header, print_row
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    CONFIG_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedTokenizerFast,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import splitaudit
from splitaudit.common.errors import InputError, describe_exception, get_first_line
from splitaudit.config.objects import SystemConfig
from splitaudit.config.options import GenerateOptions
from splitaudit.corpus.synthetic import generate_synthetic_records
from splitaudit.models.kernels import block_kernel_downloads
from splitaudit.models.loading import suppress_library_logging
from splitaudit.runtime.deployment import load_split_model

DEPTH = 4
WIDTH = 64
VOCABULARY_SIZE = 257
MAX_WEIGHT_COUNT = 20_000_000
MIN_RECOVERY_RATE = 0.99
CUT = "2:3"
# Its last block reuses the token selection of the block before it, so one side must hold both.
CUT_OVERRIDES = {"hy_v4": "2"}
# These are saved with their vision tower. Those that have no causal class are checked only if they are named.
MULTIMODAL_FAMILIES = ("emu3", "mllama", "mistral3", "qwen3_vl", "qwen3_vl_moe", "llava")

DEPTH_FIELDS = "num_hidden_layers n_layer n_layers num_layers decoder_layers num_decoder_layers num_blocks"
# Each of these fields is set to its key in every configuration whose default for it is a positive integer.
FIELDS_BY_VALUE = {
    1: "n_group n_groups topk_group num_expert_group encoder_layers num_encoder_layers depth num_global_layers",
    2: "num_experts_per_tok num_experts_per_token moe_k moe_topk o_groups zero_expert_num",
    DEPTH: f"""{DEPTH_FIELDS} num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads
        encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads num_key_value_heads num_kv_heads
        swa_num_attention_heads swa_num_key_value_heads linear_num_heads linear_num_key_heads linear_num_value_heads
        index_n_heads index_num_heads indexer_n_heads num_experts num_local_experts n_routed_experts moe_num_experts""",
    8: """rotary_dim state_size ssm_state_size mamba_d_state mamba_n_heads mamba_num_heads time_step_rank
        mamba_dt_rank chunk_size mamba_chunk_size hc_lowrank""",
    16: """head_dim qk_rope_head_dim qk_nope_head_dim d_head dim_head v_head_dim swa_head_dim global_head_dim
        kv_channels linear_head_dim linear_key_head_dim linear_value_head_dim mamba_d_head mamba_head_dim
        index_head_dim indexer_head_dim kv_lora_rank q_lora_rank o_lora_rank hidden_size_per_layer_input""",
    WIDTH: """hidden_size n_embd d_model emb_dim embed_dim out_hidden_size embedding_dim embedding_size
        input_embedding_size output_embedding_size word_embed_proj_dim lru_width ffn_dim dff d_inner dim_ff
        decoder_ffn_dim encoder_ffn_dim ffn_hidden_size expert_ffn_hidden_size feed_forward_size ple_embed_dim
        adapter_in_dim adapter_out_dim adapter_input_size hidden_size_global shape_embed_dim
        pronunciation_embed_dim""",
    32: "base_channels",
    2 * WIDTH: "mamba_d_ssm",
    VOCABULARY_SIZE: "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size",
    512: "max_position_embeddings n_positions ngram_vocab_size_base encoder_hash_byte_group_vocab",
}
VALUE_BY_FIELD = {field: value for value, fields in FIELDS_BY_VALUE.items() for field in fields.split()}
# Some families default to None for these, and cannot be built with it.
REQUIRED_FIELDS = ("head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts")

_SPARSE_ATTENTION = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 64}
_SLIDING_HEADS = {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 4, "swa_head_dim": 32}
_SLIDING_RANKS = {"swa_q_lora_rank": 16, "swa_kv_lora_rank": 16, "swa_qk_nope_head_dim": 16, "swa_v_head_dim": 16}
# By pattern of family names, the fields of the text configuration that the general rule leaves inconsistent.
OVERRIDES: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": None}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0, "kv_n_heads": 4}},
    # As in the released model, only the first blocks route by token id.
    "deepseek_v4": {"mlp_layer_types": ["hash_moe", "moe", "moe", "moe"]},
    "dory": {"n_input_layers": 1, "n_output_layers": 1},
    "dots1": {"n_shared_experts": 1},
    "dots3_note.*": _SLIDING_HEADS | _SLIDING_RANKS,
    "gemma3n.*": {"num_kv_shared_layers": 0},
    # The variant without per-layer embeddings. With them, every block needs the token ids, and the model is refused.
    "gemma4|gemma4_text": {"hidden_size_per_layer_input": 0},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 1, "kv_source_layers": None},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "mllama": {"cross_attention_layers": [1]},
    "qwen4_exp.*": _SPARSE_ATTENTION | {"indexer_compress_ratio": 4},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * DEPTH},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}


class Outcome(NamedTuple):
    # "read", "partly read", "refused", "crashed" or "not built".
    status: str
    detail: str


def shrink_fields(config: PreTrainedConfig) -> dict[str, Any]:
    """Return the constructor arguments of a tiny version of the default configuration `config`."""
    depth = next((vars(config)[name] for name in DEPTH_FIELDS.split() if name in vars(config)), None)
    fields: dict[str, Any] = {}
    for name, value in vars(config).items():
        if isinstance(value, PreTrainedConfig):
            fields[name] = {"model_type": value.model_type} | shrink_fields(value)
        elif name == "vocabulary_map":
            fields[name] = {"<image>": VOCABULARY_SIZE - 1}
        elif name in ("is_decoder", "causal"):
            fields[name] = True
        elif name in ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"):
            fields[name] = None if value is None else VOCABULARY_SIZE - 1
        elif value is None and name in REQUIRED_FIELDS:
            fields[name] = VALUE_BY_FIELD[name]
        elif type(value) is int and value > 0 and (name in VALUE_BY_FIELD or "intermediate_size" in name):
            fields[name] = VALUE_BY_FIELD.get(name, WIDTH)
        elif isinstance(value, list | tuple) and len(value) == depth:
            # One entry for each block. Every type of block occurs, on both sides of the cut if there are two.
            fields[name] = (list(dict.fromkeys(value)) * DEPTH)[:DEPTH]
    return fields


def build_family_model(family: str, **overrides: Any) -> torch.nn.Module:
    """Build a random model with the family's own initialization. Raises ValueError if it is not tiny."""
    config_class = CONFIG_MAPPING[family]
    fields = shrink_fields(config_class())
    defaults = next((values for pattern, values in OVERRIDES.items() if re.fullmatch(pattern, family)), {})
    fields.get("text_config", fields).update(defaults | overrides)
    auto_class = AutoModelForImageTextToText if family in MULTIMODAL_FAMILIES else AutoModelForCausalLM
    with block_kernel_downloads():
        with torch.device("meta"):
            weight_count = auto_class.from_config(config_class(**copy.deepcopy(fields))).num_parameters()
        if weight_count > MAX_WEIGHT_COUNT:
            raise ValueError(f"the model still has {weight_count:,} weights")
        torch.manual_seed(0)
        return auto_class.from_config(config_class(**fields)).eval()


def build_byte_tokenizer() -> PreTrainedTokenizerFast:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|endoftext|>")


def save_family_model(model: torch.nn.Module, directory: Path) -> Path:
    with suppress_library_logging():
        model.save_pretrained(directory)
        build_byte_tokenizer().save_pretrained(directory)
    return directory


def write_documents(directory: Path) -> Path:
    path = directory / "records.txt"
    path.write_text("\n".join(record[8:28] for record in generate_synthetic_records(24, seed=7)))
    return path


def measure_recovery_rate(model_directory: Path, data_path: Path, cut: str = CUT) -> float:
    """Audit the forward channel with exact weights. Raises RuntimeError if an attack or a control crashes."""
    report = splitaudit.audit(
        model=model_directory, cut=cut, device="cpu", data=data_path, steps=0, documents=8, only="forward"
    )
    if failures := [finding.message for finding in report.findings if finding.code == "attack-failed"]:
        raise RuntimeError(failures[0])
    return report.channels["forward"].readings[0].recovered["tokens"].rate


def check_family(family: str, directory: Path) -> Outcome:
    """Save a tiny model of `family` in `directory`, then audit it, train it and generate with it."""
    try:
        with suppress_library_logging():
            model = build_family_model(family)
            model(input_ids=torch.arange(8)[None], use_cache=False)
        model_directory = save_family_model(model, directory / "model")
    except Exception as error:
        return Outcome("not built", describe_exception(error.__cause__ or error, show_text=True))
    data_path, cut = write_documents(directory), CUT_OVERRIDES.get(family, CUT)
    options = {"model": model_directory, "cut": cut, "device": "cpu"}
    stage = "load"
    try:
        load_split_model(SystemConfig.from_options(GenerateOptions(**options, prompt="Dear")), "both")
        stage = "audit"
        rate = measure_recovery_rate(model_directory, data_path, cut)
        for tune in ("all", "lora"):
            stage = f"train --tune {tune}"
            splitaudit.train(**options, data=data_path, steps=2, documents=2, tune=tune, out=directory / tune)
        stage = "generate"
        splitaudit.generate(**options, prompt=["Dear", "Dear Ada"], answer_tokens=2)
    except Exception as error:
        if stage == "load" and isinstance(error, InputError):
            return Outcome("refused", get_first_line(error))
        return Outcome("crashed", f"{stage}: {describe_exception(error, show_text=True)}")
    return Outcome("read" if rate >= MIN_RECOVERY_RATE else "partly read", f"{rate:.1%}")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    counts: Counter[str] = Counter()
    print_header("family", "outcome", "tokens or cause", "seconds")
    for family in parser.parse_args(arguments).families:
        start = time.perf_counter()
        with tempfile.TemporaryDirectory() as directory:
            outcome = check_family(family, Path(directory))
        counts[outcome.status] += 1
        print_row(family, *outcome, f"{time.perf_counter() - start:.1f}")
    print_header("outcome", "families")
    for status, count in counts.most_common():
        print_row(status, count)


if __name__ == "__main__":
    main()
