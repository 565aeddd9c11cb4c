"""A model as Megatron-LM's flags. It is the reverse of `ingest.megatron.model`, which checks the result."""

from itertools import groupby

from pipeline.analytic.parameters import count_parameters
from pipeline.frameworks.megatron_family import Core, Settings, switches
from pipeline.ingest.megatron.arguments import Arguments
from pipeline.ingest.megatron.model import read_model
from pipeline.spec.errors import InputError
from pipeline.spec.model import Model, layer_pattern

_POSITIONS = {"rope": "rope", "learned": "learned_absolute", "none": "none"}
_RATIOS = {"attention": 0, "compressed_sparse": 4, "compressed": 128}
_TOLERANCE = 1e-3
"""Some families have norms or biases that no flag asks for."""


def model_settings(model: Model, seq_len: int, core: Core) -> Settings:
    """Only what sets the sizes and the work: not rotary bases, router scores or initialisation."""
    if (
        model.position not in _POSITIONS
        or (model.window and model.window.chunked)
        or model.norms_per_layer != 2
    ):
        raise _not_buildable(model, "its positions, its chunked attention or its further norms")
    settings = _shape(model, seq_len) | _attention(model) | _experts(model) | _mixers(model, core)
    values = {name: "True" if value is None else value for name, value in settings.items()}
    built, wanted = (
        count_parameters(each).by_part
        for each in (read_model(Arguments(values, model.name), model.name), model)
    )
    text_parts = [part for part in {*built, *wanted} if part not in ("vision", "projector")]
    gaps = {part: abs(built.get(part, 0) - wanted.get(part, 0)) for part in text_parts}
    if sum(gaps.values()) > _TOLERANCE * sum(built.values()):
        raise _not_buildable(model, f"its {max(gaps, key=gaps.__getitem__).replace('_', ' ')}")
    return settings


def _not_buildable(model: Model, part: str) -> InputError:
    return InputError(
        f"Megatron-LM's own flags cannot build {model.name}: none says {part}. Export without --with-model, "
        "and build the model with a --spec of your own."
    )


def _numbers(**values: object) -> Settings:
    return {name: str(value) for name, value in values.items() if value}


def _listed(values: list[int]) -> str:
    """As Megatron reads a list: ([0]*3+[1]*58)."""
    period = next(n for n in range(1, len(values) + 1) if values == values[:n] * (len(values) // n))
    runs = "+".join(f"[{value}]*{len(list(run))}" for value, run in groupby(values[:period]))
    return f"({runs})" + (f"*{len(values) // period}" if period < len(values) else "")


def _shape(model: Model, seq_len: int) -> Settings:
    settings = _numbers(
        num_layers=model.layers,
        hidden_size=model.hidden,
        ffn_hidden_size=model.ffn_hidden,
        vocab_size=model.vocab,
        seq_length=seq_len,
        max_position_embeddings=max(seq_len, model.max_positions),
        position_embedding_type=_POSITIONS[model.position],
        normalization="RMSNorm" if model.norm == "rmsnorm" else "LayerNorm",
        hidden_dropout="0.1" if model.hidden_dropout else "0.0",
        mtp_num_layers=model.mtp_layers,
        mhc_num_residual_streams=model.residual_streams > 1 and model.residual_streams,
    )
    return settings | switches(
        swiglu=model.gated_mlp,
        squared_relu=model.one_part_layers and not model.gated_mlp,
        disable_bias_linear=not model.mlp_bias,
        untie_embeddings_and_output_weights=not model.tied_embeddings,
        enable_mhc_connections=model.residual_streams > 1,
    )


def _attention(model: Model) -> Settings:
    mla, grouped = model.mla, model.kv_heads != model.heads and not model.compression
    settings = _numbers(
        num_attention_heads=model.heads,
        num_query_groups=grouped and model.kv_heads,
        kv_channels=model.v_head_dim,
        attention_dropout="0.1" if model.attention_dropout else "0.0",
        softmax_type=model.attention_sinks and not model.compression and "learnable",
    ) | switches(
        group_query_attention=grouped,
        add_qkv_bias=model.qkv_bias and not model.mlp_bias,
        qk_layernorm=mla or model.compression or model.qk_norm != "none",
        attention_output_gate=model.attention_gate,
        multi_latent_attention=mla or model.compression,
    )
    if mla:
        settings |= _numbers(
            q_lora_rank=mla.q_lora_rank,
            kv_lora_rank=mla.kv_lora_rank,
            qk_head_dim=mla.qk_nope_head_dim,
            qk_pos_emb_head_dim=mla.qk_rope_head_dim,
            v_head_dim=mla.v_head_dim,
        )
    if model.window and not model.compression:
        windowed = [int(layer.window is not None) for layer in model.stack]
        settings |= _numbers(
            window_size=f"{model.window.size},0",
            window_attn_skip_freq=not all(windowed) and _listed(windowed),
        )
    return settings


def _experts(model: Model) -> Settings:
    if (experts := model.experts) is None:
        return {}
    is_moe = [int(layer.moe) for layer in model.stack]
    return _numbers(
        num_experts=experts.count,
        moe_router_topk=experts.top_k,
        moe_ffn_hidden_size=experts.ffn_hidden,
        moe_shared_expert_intermediate_size=experts.shared_ffn_hidden,
        moe_latent_size=experts.latent,
        moe_layer_freq=not (all(is_moe) or model.one_part_layers) and _listed(is_moe),
    ) | switches(moe_shared_expert_gate=experts.shared_gate, moe_router_pre_softmax=experts.top_k == 1)


def _mixers(model: Model, core: Core) -> Settings:
    settings: Settings = {}
    mixers = [layer.mixer for layer in model.stack]
    if model.one_part_layers:
        stack = "hybrid.hybrid_layer_specs hybrid" if core >= (0, 18) else "mamba.mamba_layer_specs mamba"
        settings["spec"] = f"megatron.core.models.{stack}_stack_spec"
        settings["hybrid_layer_pattern" if core >= (0, 17) else "hybrid_override_pattern"] = layer_pattern(
            model
        )
    if mamba := model.mamba:
        settings |= _numbers(
            mamba_num_heads=mamba.heads,
            mamba_head_dim=mamba.head_dim,
            mamba_state_dim=mamba.state,
            mamba_num_groups=mamba.groups,
        )
    if net := model.delta_net:
        settings |= _numbers(
            experimental_attention_variant=not model.one_part_layers and "gated_delta_net",
            linear_attention_freq=_listed([int(mixer == "delta_net") for mixer in mixers]),
            linear_num_key_heads=net.key_heads,
            linear_num_value_heads=net.value_heads,
            linear_key_head_dim=net.key_head_dim,
            linear_value_head_dim=net.value_head_dim,
            linear_conv_kernel_dim=net.conv_kernel,
        )
    if indexer := model.indexer:
        picks = [number for number, mixer in enumerate(mixers, 1) if mixer == "sparse"]
        first_shared = mixers.index("shared_index") if "shared_index" in mixers else 0
        settings |= _numbers(
            experimental_attention_variant="dsa",
            dsa_indexer_n_heads=indexer.heads,
            dsa_indexer_head_dim=indexer.head_dim,
            dsa_indexer_topk=indexer.top_k,
            dsa_indexer_skip_topk_offset=first_shared,
            dsa_indexer_topk_freq=first_shared
            and min(n for n in (*picks, 2 * len(mixers)) if n > first_shared) - first_shared,
        )
    if (compression := model.compression) and model.window:
        settings |= _numbers(
            experimental_attention_variant="dsv4_hybrid",
            csa_compress_ratios=_listed([_RATIOS[mixer] for mixer in mixers] + [0] * model.mtp_layers),
            csa_window_size=model.window.size,
            q_lora_rank=compression.q_lora_rank,
            v_head_dim=model.head_dim,
            output_projection_groups=compression.output_groups,
            output_projection_lora_rank=compression.output_rank,
        )
    return settings
