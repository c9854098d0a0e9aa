"""Shrinks a model's default config, by the names that configs commonly use."""

VOCABULARY = 320
_NAMES_BY_SIZE = {
    64: """hidden_size d_model n_embd embed_dim dim embedding_size emb_dim projection_dim out_hidden_size
        intermediate_size ffn_dim encoder_ffn_dim decoder_ffn_dim d_ff n_inner hidden_dim ffn_hidden_size
        word_embed_proj_dim shared_intermediate_size mlp_dim intermediate_size_mlp dense_intermediate_size
        cross_attention_hidden_size encoder_hidden_size output_dim lru_width pooler_hidden_size vision_output_dim
        projector_input_dim projector_output_dim mm_hidden_size text_hidden_size output_hidden_size projection_size
        attention_hidden_size upsample_groups""",
    32: """head_dim d_kv kv_channels moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size
        kv_lora_rank q_lora_rank global_head_dim swa_head_dim linear_key_head_dim linear_value_head_dim mamba_d_head
        mamba_head_dim moe_shared_expert_intermediate_size attention_head_dim""",
    16: """qk_nope_head_dim qk_rope_head_dim v_head_dim mamba_d_state ssm_state_size rotary_dim mamba_chunk_size
        hidden_size_per_layer_input""",
    8: "sliding_window local_attention sliding_window_size attention_chunk_size index_topk latent_query_num",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads mamba_num_heads zero_expert_num",
    2: """num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers
        num_encoder_layers depth num_attention_heads n_head n_heads num_heads encoder_attention_heads
        decoder_attention_heads num_experts_per_tok moe_topk moe_k top_k_experts linear_num_key_heads
        linear_num_value_heads encoder_num_hidden_layers decoder_num_hidden_layers encoder_num_attention_heads
        decoder_num_attention_heads encoder_num_key_value_heads decoder_num_key_value_heads num_key_value_heads
        num_kv_heads num_global_key_value_heads""",
    1: "n_group topk_group first_k_dense_replace mamba_n_groups n_groups",
    0: "num_kv_shared_layers num_nextn_predict_layers",
}
SIZES = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}
# For the fields that a default config leaves as None.
IF_UNSET = {
    "head_dim": 32,
    "vocab_size": VOCABULARY,
    "num_experts_per_tok": 2,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_key_value_heads": 2,
    "vocabulary_map": {"<image>": 210},
    "default_language": "en_XX",
}
# For the fields that name layers, or depend on other sizes.
ALWAYS = {
    "num_experts_per_token": 2,
    "deepstack_visual_indexes": [0],
    "fullatt_block_indexes": [1],
    "attn_layer_indices": [1],
    "full_attn_idxs": [1],
    "cross_attention_layers": [1],
    "attn_layer_period": 2,
    "attn_layer_offset": 1,
    "expert_layer_period": 2,
    "max_source_positions": 24,
    "num_conv_pos_embedding_groups": 2,
    "mamba_d_ssm": 128,
    "mm_tokens_per_image": 4,
}
SAM_ENCODER = {"output_channels": 64, "num_pos_feats": 32, "window_size": 3, "global_attn_indexes": [1]}
BY_TYPE = {
    "bert-generation": {"is_decoder": True},
    "esm": {"pad_token_id": 1},
    "gemma4_text": {"global_head_dim": 32},
    "gemma4_unified_text": {"global_head_dim": 32},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "hrm_text": {"prefix_lm": False},
    "lfm2_moe": {"layer_types": ["full_attention", "conv"]},
    **{kind: {"decoder_start_token_id": 0} for kind in ("t5", "mt5")},
    "sam_vision_model": SAM_ENCODER,
    "sam_hq_vision_model": SAM_ENCODER,
    "swin": {"depths": [2, 2], "num_heads": [2, 4], "window_size": 2},
}
DERIVED = "out_features", "out_indices", "stage_names", "_out_features", "_out_indices", "per_layer_config"
DERIVED += ("image_embedding_size",)
MULTIMODAL_ROPE = "vl_", "glm4v", "glm_image", "cosmos3", "qwen3_5", "glm_ocr", "omni_text"


def shrink(fields):
    """Takes and gives the dict of a config."""
    depths = (fields.get(name) for name in ("num_hidden_layers", "num_layers", "n_layer", "depth"))
    layers = next((depth for depth in depths if isinstance(depth, int)), 0)
    small = {name: _shrunk(name, value, layers) for name, value in fields.items() if name not in DERIVED}
    small |= {name: value for name, value in IF_UNSET.items() if name in small and small[name] is None}
    small |= {name: value for name, value in ALWAYS.items() if name in small}
    return small | _heads(fields) | _media(small) | _rope(small) | BY_TYPE.get(fields.get("model_type"), {})


def _shrunk(name, value, layers):
    if isinstance(value, dict) and name.endswith(("config", "encoder", "decoder")):
        return shrink(value)
    if (name.endswith(("token_id", "token_index", "_token_idx")) or name == "padding_idx") and value is not None:
        token = value[0] if isinstance(value, list) else value
        return token if token < 4 else 200 + token % 113  # Apart from the ordinary tokens, and mostly from each other.
    if type(value) is int and value > 0:
        if "vocab_size" in name and "type" not in name:
            return min(value, VOCABULARY)
        if name == "max_position_embeddings":
            return min(max(value, 32), 4096)
        return SIZES.get(name, value)
    if type(value) is float and ("drop" in name or "jitter" in name):
        return 0.0
    if isinstance(value, (list, tuple)) and len(value) == layers > 2 and not name.startswith(("conv", "out_", "stage")):
        return [value[0], next((kind for kind in value if kind != value[0]), value[0])]
    return value


def _heads(fields):
    if "kv_lora_rank" in fields:
        return {name: size for name, size in (("head_dim", 16), ("qk_head_dim", 32)) if name in fields}
    changes = {"v_head_dim": 32} if fields.get("v_head_dim") else {}
    kv_heads = fields.get("num_key_value_heads")
    if isinstance(kv_heads, int) and kv_heads != fields.get("num_attention_heads"):
        changes["num_key_value_heads"] = 1
    return changes


def _media(fields):
    changes = {}
    if type(fields.get("image_size")) is int and type(fields.get("patch_size")) is int:
        changes["image_size"] = 4 * fields["patch_size"]
    if "conv_dim" in fields:
        changes["conv_dim"] = [16] * len(fields["conv_dim"]) if isinstance(fields["conv_dim"], (list, tuple)) else 64
    if "frequency_stride" in fields:
        changes["max_length"] = 128
    return changes


def _rope(fields):
    if "vocab_size" not in fields or not any(part in fields.get("model_type", "") for part in MULTIMODAL_ROPE):
        return {}
    name = "rope_parameters" if "rope_parameters" in fields else "rope_scaling"
    rope = fields.get(name) or {"rope_type": "default"}
    half = int(16 * rope.get("partial_rotary_factor", 1))
    return {name: rope | {"mrope_section": [half // 2, half // 4, half // 4]}}
