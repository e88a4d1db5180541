"""Write a Llama-style model from the hub as llama.cpp's own converter and quantiser would."""

import json
from pathlib import Path

LAYER_NAMES = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


def write_gguf(repository, kind, path):
    """The tied embedding stays Q8_0, as the quantiser keeps it where Q6_K's blocks do not fit."""
    import gguf
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    config = json.loads(Path(hf_hub_download(repository, "config.json")).read_text())
    weights = load_file(hf_hub_download(repository, "model.safetensors"))
    heads = {"attn_q": config["num_attention_heads"], "attn_k": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["attn_q"])
    writer.add_head_count_kv(heads["attn_k"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")

    def add(name, source, kind, pairs_in=0):
        array = weights[f"model.{source}.weight"].float().numpy()
        if pairs_in:  # llama.cpp rotates neighbours, and transformers the two halves of a head
            array = (
                array.reshape(pairs_in, 2, -1, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
            )
        kind = gguf.GGMLQuantizationType[kind if array.ndim == 2 else "F32"]
        writer.add_tensor(f"{name}.weight", gguf.quantize(array, kind), raw_dtype=kind)

    add("token_embd", "embed_tokens", "Q8_0")
    add("output_norm", "norm", kind)
    for layer in range(config["num_hidden_layers"]):
        for source, name in LAYER_NAMES.items():
            add(f"blk.{layer}.{name}", f"layers.{layer}.{source}", kind, heads.get(name, 0))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
