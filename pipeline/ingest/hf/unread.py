"""Sorts the keys that a family's rules did not read: harmless, a feature that is not modelled, or unknown."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from difflib import get_close_matches
from typing import Any

from pipeline.ingest.hf.keys import OTHER_NAMES
from pipeline.spec.checks import unquoted
from pipeline.spec.errors import OTHER_MODEL
from pipeline.spec.model import Model

_MOST_KEYS_SHOWN = 40

_HARMLESS = re.compile(
    "|".join([
        # About the file, the tokenizer or the engine. Quantisation is read where weights are served.
        r"^_|token_i(d|ndex)|tokenizer|dtype|version|^(model_type|architectures|auto_map|use_cache|task_specific_params|prefix)$",
        r"^(id2label|label2id|problem_type|finetuning_task|torchscript|use_bfloat16|tf_legacy_loss|ignore_index)$",
        r"^(output_(attentions|hidden_states|scores|router_logits|past)|return_dict|summary_|unsloth|use_flash|attn_implementation|gradient_checkpointing)",
        r"^(is_decoder|is_llama_config|ep_size|pretraining_tp|chunk_size_feed_forward|num_logits_to_keep)$",
        r"^(cache_implementation|use_mamba_kernels|bf16|fp16|fp32|slow_but_exact|tie_encoder_decoder)$",
        r"quantization|compression_config|fusion$|in_fp32$|^use_unified_vision_chunk$|placeholder|^language_model_only$",
        # Decoding.
        r"^(do_sample|temperature|top_k|top_p|typical_p|early_stopping|bad_words_ids|remove_invalid_values)$",
        r"^(min_length|max_length|num_beam|num_return_sequences)|_penalty$|ngram_size$",
        # Numbers that scale, clamp or start a tensor, and how positions are encoded.
        r"(^|_)eps|init(ializer|_std|_method)|softcap|clip_qkv|^time_step|^mamba_dt_|^reorder_and_upcast_attn$",
        r"(^|_)m?rope(?!_head_dim)|rotary|^(n_ctx|initial_context_length|offset_alibi|tokens_per_second)$",
        r"scal(e|ing|ar)|multiplier|^swiglu_|^attn_temperature_tuning$|^original_max_position|^max_seq\w*$",
        r"^(embd_pdrop|\w+_dropout|layerdrop|drop_path_rate)$|_act$|^(hidden_activation|activation(_function)?)$",
        r"^output_gate_type$",
        # Where the residual is added.
        r"^(apply_residual_connection_post_layernorm|fp32_residual_connection|use_parallel_residual)$",
        r"^skip_bias_add",
        # How the router scores and balances. Routing is taken to be even.
        r"^(n_group|topk_group|topk_method|scoring_func|norm_topk_prob|seq_aux|use_routing_bias)$",
        r"aux_loss|z_loss|^router_jitter|^moe_shared_expert_overlap$",
    ])
)  # fmt: skip

_FEATURES = {
    "multi-token prediction": r"nextn|mtp",
    "linear attention": r"^linear_|full_attention_interval|^kda|lightning|attn_type_list",
    "state-space layers": r"mamba|ssm|conv_?(kernel|bias)|hybrid_override"
    r"|^(state_size|d_state|n_groups|chunk_size|expand)$",
    "sparse attention": r"^index|sparse_att|^dsa",
    "compressed attention": r"^compress_|^o_(groups|lora_rank)$",
    "latent attention": r"lora_rank|^qk_(nope|rope)_head_dim$|^mla_",
    "hyper-connections": r"^m?hc_|^attn_res",
    "zero-compute experts": r"zero_expert",
    "experts": r"expert|moe|first_k_dense|decoder_sparse_step|mlp_only_layers|shared_intermediate",
    "windowed or chunked attention": r"window|^swa_|attention_chunk|hybrid_layer_pattern",
    "layers of several kinds": r"layer_types|block_type|block_configs|per_layer|attn_layer|^global_",
    "attention gates": r"output_gate|attn_gate",
    "attention sinks": r"sink",
    "shared keys and values": r"kv_shared|k_eq_v",
    "an encoder or cross-attention": r"encoder|cross_att",
    "attention without a causal mask": r"bidirectional",
    "audio": r"audio|speech",
    "a vision tower": r"^vis(ion|ual)(_config)?$",
    "norms of queries and keys": r"qk_(layer)?norm",
    "biases": r"bias",
    "pruned heads": r"pruned_heads",
}
"""What a key turns on, by its name. Null, false and 0 turn nothing on."""


def _head_dims(model: Model) -> list[int]:
    """With MLA, configs give the whole head or either of its parts under this name."""
    return [model.head_dim, *([model.mla.qk_rope_head_dim, model.mla.qk_nope_head_dim] if model.mla else [])]


def _layer_types(model: Model) -> list[list[str]]:
    return [["sliding_attention" if layer.window else "full_attention" for layer in model.stack]]


_RESTATED: dict[str, Callable[[Model], Iterable[Any]]] = {
    "num_key_value_heads": lambda model: [model.kv_heads],
    "head_dim": _head_dims,
    "v_head_dim": lambda model: [model.v_head_dim],
    "swa_v_head_dim": lambda model: [model.v_head_dim],
    "swa_num_attention_heads": lambda model: [model.heads],
    "mlp_bias": lambda model: [model.mlp_bias],
    "layer_types": _layer_types,
    "position_embedding_type": lambda model: [model.position],
    "is_causal": lambda model: [True],
    **dict.fromkeys(("qk_head_dim", "attention_head_dim", "swa_head_dim"), lambda model: [model.head_dim]),
    **dict.fromkeys(("attention_bias", "qkv_bias", "use_bias"), lambda model: [model.qkv_bias]),
    **dict.fromkeys(("use_qk_norm", "qk_layernorm"), lambda model: [model.qk_norm != "none"]),
    **dict.fromkeys(("attn_output_gate", "attention_output_gate"), lambda model: [model.attention_gate]),
}  # fmt: skip
"""Keys that a family does not read because it fixes their value. They are harmless where they agree."""

_UNGATED_ACTIVATIONS = ("relu2", "squared_relu")


def unread_keys(values: Mapping[str, Any], read: set[str], place: str = "") -> Iterator[tuple[str, Any]]:
    """Each by its whole path. A table is searched only if some rule went into it."""
    for key, value in values.items():
        path = place + key
        if isinstance(value, dict) and f"{path}." in read:
            yield from unread_keys(value, read, f"{path}.")
        elif path not in read:
            yield path, unquoted(value)


def key_warnings(
    unread: Iterable[tuple[str, Any]], model: Model, harmless: Iterable[str], implied: Mapping[str, Any]
) -> tuple[str, ...]:
    """One for the features that `model` lacks, with the keys that ask for them, and one for unknown keys."""
    features: dict[str, list[str]] = {}
    unknown, known = [], set(harmless)
    for path, value in unread:
        key = path.rpartition(".")[2]
        if value is None or key in known:
            continue
        if key in implied or (key in _RESTATED and "vision_config." not in path):
            if value not in ([implied[key]] if key in implied else _RESTATED[key](model)):
                features.setdefault(_feature(key) or "another shape than the family's", []).append(path)
        elif key.endswith("hidden_act") and value in _UNGATED_ACTIVATIONS and model.gated_mlp:
            features.setdefault("an MLP without a gate", []).append(path)
        elif _HARMLESS.search(key):
            continue
        elif feature := _feature(key):
            if value:
                features.setdefault(feature, []).append(path)
        elif value not in ([], {}, ""):
            unknown.append(_with_nearest(path, key))
    warnings = []
    if features:
        warnings.append(
            f"{OTHER_MODEL}. The config of {model.name} asks for {'; '.join(_phrases(features))}, which the "
            f"family {model.family} does not have. Check its model_type."
        )
    if unknown:
        warnings.append(
            f"Warning: the config of {model.name} has unknown keys, which are taken to change nothing: "
            f"{_listed(unknown)}."
        )
    return tuple(warnings)


def lacked_features(values: Mapping[str, Any]) -> str:
    """For the refusal of an unknown family: what its config asks for beyond a Llama's."""
    usual = {"tie_word_embeddings", "text_config", *_RESTATED, *OTHER_NAMES}.union(*OTHER_NAMES.values())
    text = values.get("text_config")
    features: dict[str, list[str]] = {}
    for key, value in {**values, **(text if isinstance(text, dict) else {})}.items():
        if value and key not in usual and not _HARMLESS.search(key):
            features.setdefault(_feature(key) or "keys that were not understood", []).append(key)
    return "; ".join(_phrases(features))


def _feature(key: str) -> str | None:
    return next((feature for feature, pattern in _FEATURES.items() if re.search(pattern, key)), None)


def _phrases(features: Mapping[str, list[str]]) -> tuple[str, ...]:
    return tuple(f"{feature} ({_listed(keys)})" for feature, keys in features.items())


def _listed(keys: list[str]) -> str:
    return ", ".join(keys[:_MOST_KEYS_SHOWN]) + ", ..." * (len(keys) > _MOST_KEYS_SHOWN)


def _with_nearest(path: str, key: str) -> str:
    near = get_close_matches(key, ["tie_word_embeddings", *OTHER_NAMES, *_RESTATED], 1, 0.85)
    return f"{path} (did you mean {near[0]}?)" if near and near[0] != key else path
