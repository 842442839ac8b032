"""Write a Llama model with a byte-level tokenizer as a GGUF file, and quantize it with llama.cpp."""

import json

import gguf


def interleave_rotary_rows(weights, head_count):
    """transformers rotates the two halves of a head together, and llama.cpp adjacent entries."""
    return weights.unflatten(0, (head_count, 2, -1)).transpose(1, 2).flatten(0, 2)


def write_gguf(model, tokenizer, path, rotary_factors=None):
    """Write float32 weights. `rotary_factors` is `[head_width / 2]`, the divisors of the rotary frequencies."""
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name(path.stem)
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    _add_tokenizer(writer, tokenizer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weights in model.named_parameters():
        if "q_proj" in name or "k_proj" in name:
            weights = interleave_rotary_rows(weights, len(weights) // config.head_dim)
        writer.add_tensor(names.get_name(name, [".weight"]), weights.detach().float().numpy())
    if rotary_factors is not None:
        writer.add_tensor("rope_freqs.weight", rotary_factors.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def quantize_gguf(source, path, quantization):
    """`quantization` is a name such as Q4_K_M."""
    import llama_cpp

    parameters = llama_cpp.llama_model_quantize_default_params()
    parameters.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{quantization}")
    if llama_cpp.llama_model_quantize(bytes(source), bytes(path), parameters):
        raise RuntimeError(f"llama.cpp cannot quantize {source} as {quantization}")
    return path


def _add_tokenizer(writer, tokenizer):
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    control_ids = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    token_ids = range(len(tokenizer))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens([*token_ids]))
    writer.add_token_types([gguf.TokenType["CONTROL" if index in control_ids else "NORMAL"] for index in token_ids])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id or tokenizer.eos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)
