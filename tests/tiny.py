"""Tiny random models of many families, with a byte-level tokenizer."""

import copy

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

from splitaudit.models.kernels import block_kernel_downloads
from splitaudit.models.parts import find_blocks

DEPTH = 4
VOCABULARY = 257
WIDTH = 64

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "num_hidden_layers": DEPTH,
    "num_attention_heads": 4,
    "bos_token_id": 256,
    "eos_token_id": 256,
    "pad_token_id": None,
    "initializer_range": 0.05,
}
_LIMIT = {"max_position_embeddings": 128}
_GATED = _LIMIT | {"intermediate_size": 96, "num_key_value_heads": 2}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}

FAMILIES = {
    "gpt2": _LIMIT,
    "llama": _GATED,
    "qwen2": _GATED,
    "qwen3": _GATED | {"head_dim": 16, "tie_word_embeddings": True},
    "qwen3_moe": _GATED | _EXPERTS | {"head_dim": 16},
    "mistral": _GATED | {"sliding_window": 4},
    "gemma3_text": _GATED
    | {"head_dim": 16, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    | {"final_logit_softcapping": 2.0},
    "gpt_neox": _LIMIT | {"intermediate_size": 96},
    "phi3": _GATED,
    "opt": _LIMIT | {"ffn_dim": 96, "word_embed_proj_dim": 48},
    # These two cannot take a tree of candidates, and their blocks return tuples.
    "bloom": {},
    "gpt_neo": _LIMIT | {"attention_types": [[["local", "global"], 2]], "window_size": 4},
}


_OTHER_FAMILIES = {"gemma2": _GATED | {"head_dim": 16}, "granite": _GATED}
# Each vision tower has as many blocks as the text decoder.
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": DEPTH, "num_attention_heads": 2}
_IMAGE = {"image_size": 8, "patch_size": 4}
_TEXT = _COMMON | _GATED | {"head_dim": 16}
MULTIMODAL_FAMILIES = {
    "gemma3": {"text_config": _TEXT, "vision_config": _VISION | _IMAGE, "mm_tokens_per_image": 4},
    # For these two, AutoModelForCausalLM loads the text decoder alone.
    "llama4": {
        "text_config": _TEXT | {"intermediate_size_mlp": 96, "num_local_experts": 2},
        "vision_config": _VISION
        | _IMAGE
        | {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
    },
    "qwen3_5": {
        "text_config": _TEXT
        | {"head_dim": 64, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
        | {"linear_key_head_dim": 8, "linear_value_head_dim": 8},
        "vision_config": {
            "depth": DEPTH,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 2,
            "out_hidden_size": WIDTH,
        },
    },
}


def build_model(family="gpt2", seed=0, **overrides):
    torch.manual_seed(seed)
    config = AutoConfig.for_model(family, **_COMMON | (FAMILIES | _OTHER_FAMILIES)[family] | overrides)
    with block_kernel_downloads():
        return AutoModelForCausalLM.from_config(config).eval()


def build_multimodal_model(family):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **copy.deepcopy(MULTIMODAL_FAMILIES[family]))
    return AutoModelForImageTextToText.from_config(config).eval()


def build_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|endoftext|>")


def build_merging_tokenizer():
    """It has 259 tokens. llama.cpp needs a vocabulary with merges."""
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<|endoftext|>", "th", "in"]
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, [("t", "h"), ("i", "n")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|endoftext|>")


def save_model(directory, family="gpt2", seed=0):
    build_model(family, seed).save_pretrained(directory)
    build_tokenizer().save_pretrained(directory)
    return str(directory)


def draw_token_ids(*shape, seed=0):
    return torch.randint(256, shape, generator=torch.Generator().manual_seed(seed))


def compute_traffic(model, ids, cut, mask=None, position_ids=None):
    """The activation and its gradient, taken from the unsplit model by a hook."""
    seen = []
    labels = ids if mask is None else ids.where(mask.bool(), -100)
    with find_blocks(model)[cut].register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        loss = model(ids, attention_mask=mask, position_ids=position_ids, labels=labels).loss
    return {"activation": seen[0].detach(), "activation_grad": torch.autograd.grad(loss, seen[0])[0]}
