"""The layers other than plain attention that Megatron's or MindSpeed's arguments ask for."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pipeline.ingest.megatron.arguments import Arguments
from pipeline.spec.errors import InputError
from pipeline.spec.mixers import Compression, DeltaNet, Indexer, Mamba, Mixer
from pipeline.spec.model import Model, Window, pattern_fields

PATTERN = ("hybrid_layer_pattern", "hybrid_override_pattern")
_VARIANT = ("experimental_attention_variant", "linear_attention_type")
_COMPRESSED: dict[int, Mixer] = {0: "attention", 4: "compressed_sparse", 128: "compressed"}


def pattern_stages(args: Arguments) -> list[str] | None:
    """A hybrid model's letters, cut at each `|`. Those of MTP, after a `/`, are left out."""
    pattern = args.text(*PATTERN)
    return pattern.partition("/")[0].split("|") if pattern else None


def with_mixers(args: Arguments, model: Model, slots: Sequence[int]) -> Model:
    """`slots` are the numbers that the arguments give to the model's layers, no-op layers counted."""
    if stages := pattern_stages(args):
        return _hybrid(args, model, "".join(stages))
    for name in ("hybrid_attention_ratio", "hybrid_mlp_ratio"):
        if (args.text(name) or "0").strip("0."):
            raise args.error((name,), "does not say which layer is which. Add --hybrid-override-pattern.")
    variant = args.text(*_VARIANT)
    if variant in ("gdn", "gated_delta_net") or args.number("full_attention_interval", least=0):
        return replace(model, mixers=_linear_layers(args, slots), delta_net=_delta_net(args))
    if variant == "dsa" or args.is_on("enable_dsa_indexer"):
        return replace(model, mixers=_sparse_layers(args, slots), indexer=_indexer(args))
    if variant == "dsv4_hybrid":
        return _compressed(args, model, slots)
    if variant:
        raise args.error(_VARIANT, f"is {variant[:40]!r}, a kind of attention that is not modelled.")
    return model


def _hybrid(args: Arguments, model: Model, pattern: str) -> Model:
    try:
        fields: dict[str, Any] = pattern_fields(pattern, model.experts)
    except InputError as error:
        raise args.error(PATTERN, f"is not modelled. {error}") from None
    if "M" in pattern:
        head_dim = args.number("mamba_head_dim") or 64
        inner = args.number("mamba_d_ssm") or model.hidden * (args.number("mamba_expand") or 2)
        fields["mamba"] = Mamba(
            heads=args.number("mamba_num_heads") or max(inner // head_dim, 1),
            head_dim=head_dim,
            state=args.number("mamba_state_dim") or 128,
            groups=args.number("mamba_num_groups") or 8,
            conv_kernel=args.number("mamba_d_conv") or 4,
        )
    if "G" in pattern:
        fields["delta_net"] = _delta_net(args)
    return replace(model, mtp_layers=(args.text(*PATTERN) or "").count("/") or model.mtp_layers, **fields)


def _per_layer(args: Arguments, name: str, slots: Sequence[int]) -> list[int]:
    listed = args.numbers(name) or []
    if len(listed) <= slots[-1]:
        raise args.error((name,), f"must list each of the model's {slots[-1] + 1} layers, not {len(listed)}.")
    return [listed[slot] for slot in slots]


def _linear_layers(args: Arguments, slots: Sequence[int]) -> tuple[Mixer, ...]:
    period = args.number("full_attention_interval", least=0)
    if period or len(args.numbers("linear_attention_freq") or []) == 1:
        period = period or args.need("linear_attention_freq")
        linear = [(slot + 1) % period for slot in slots]
    else:
        linear = _per_layer(args, "linear_attention_freq", slots)
    return tuple("delta_net" if is_linear else "attention" for is_linear in linear)


def _delta_net(args: Arguments) -> DeltaNet:
    return DeltaNet(
        key_heads=args.number("linear_num_key_heads") or 16,
        value_heads=args.number("linear_num_value_heads") or 32,
        key_head_dim=args.number("linear_key_head_dim") or 128,
        value_head_dim=args.number("linear_value_head_dim") or 128,
        conv_kernel=args.number("linear_conv_kernel_dim") or 4,
    )


def _sparse_layers(args: Arguments, slots: Sequence[int]) -> tuple[Mixer, ...]:
    """Between two layers that pick keys, the others reuse the last pick."""
    if letters := args.text("index_topk_pattern"):
        return tuple("shared_index" if letters[slot : slot + 1] == "S" else "sparse" for slot in slots)
    period = args.number("dsa_indexer_topk_freq", "index_topk_freq") or 1
    first = args.number("dsa_indexer_skip_topk_offset", "index_skip_topk_offset", least=0)
    first = first or (2 if args.is_on("enable_dsa_indexer") else 1)
    return tuple("shared_index" if max(slot + 1 - first, 0) % period else "sparse" for slot in slots)


def _indexer(args: Arguments) -> Indexer:
    return Indexer(
        heads=args.number("dsa_indexer_n_heads", "index_n_heads") or 64,
        head_dim=args.number("dsa_indexer_head_dim", "index_head_dim") or 128,
        top_k=args.number("dsa_indexer_topk", "index_topk") or 2048,
    )


def _compressed(args: Arguments, model: Model, slots: Sequence[int]) -> Model:
    ratios = _per_layer(args, "csa_compress_ratios", slots)
    if not set(ratios) <= set(_COMPRESSED):
        raise args.error(("csa_compress_ratios",), "may hold only 0, 4 and 128.")
    return replace(
        model,
        mla=None,
        kv_heads=1,
        head_dim=args.number("v_head_dim") or 128,
        attention_sinks=True,
        window=Window(args.number("csa_window_size") or 128),
        mixers=tuple(_COMPRESSED[ratio] for ratio in ratios),
        indexer=_indexer(args),
        compression=Compression(
            q_lora_rank=args.need("q_lora_rank"),
            output_groups=args.number("output_projection_groups") or 8,
            output_rank=args.number("output_projection_lora_rank") or 1024,
        ),
    )
