"""The output of `models` and `devices`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from pipeline.analytic.parameters import count_parameters
from pipeline.analytic.rates import device_rates, rates_note
from pipeline.report.terminal import print_table, say
from pipeline.spec.device import PEAK_KEYS, Device
from pipeline.spec.model import Model, distinct_blocks
from pipeline.spec.model_dict import model_to_dict
from pipeline.spec.units import GIB
from pipeline.spec.vision import Images


def model_json(model: Model) -> dict[str, Any]:
    parameters = count_parameters(model)
    return {
        "name": model.name,
        "parameters": parameters.total,
        "active_parameters": parameters.active,
        "mtp_parameters": parameters.mtp,
        "parameters_by_part": dict(parameters.by_part),
        "blocks": [
            {"name": block.name, "role": block.role, "count": block.count} for block in model.blocks(Images())
        ],
        "shape": model_to_dict(model),
        "warnings": list(model.warnings),
    }


def _attention_kind(model: Model) -> str:
    if model.mla or model.compression:
        return "MLA" if model.mla else "compressed"
    return "MHA" if model.kv_heads == model.heads else "MQA" if model.kv_heads == 1 else "GQA"


def _features(model: Model) -> str:
    experts = model.experts and f"{model.experts.top_k} of {model.experts.count} experts"
    window = model.window and ("chunks" if model.window.chunked else "window")
    mixer = "Mamba" if model.mamba else "delta net" if model.delta_net else model.indexer and "sparse"
    features = (mixer, experts, window, model.mtp_layers and "MTP", model.vision and "vision")
    return ", ".join([_attention_kind(model), *(feature for feature in features if feature)])


def print_models(models: Sequence[Model]) -> None:
    def row(model: Model) -> tuple[object, ...]:
        total, active = (f"{count / 1e9:,.2f}" for count in count_parameters(model)[:2])
        return (
            model.name,
            total,
            active,
            model.layers,
            model.hidden,
            model.heads,
            model.vocab,
            _features(model),
        )

    headers = ("model", "params B", "active B", "layers", "hidden", "heads", "vocab", "features")
    print_table(headers, map(row, models), left=(0, 7))
    say()
    say("--model also takes a config.json, its folder, or a Hugging Face id. Details: stagewise models NAME")


def _attention_lines(model: Model) -> Iterator[tuple[str, str]]:
    attention = f"{_attention_kind(model)}, {model.heads} heads of {model.head_dim}"
    attention += f" (values {model.v_head_dim})" if model.mla or model.value_head_dim else ""
    if model.mla:
        attention += f", KV rank {model.mla.kv_lora_rank}"
        attention += f", query rank {model.mla.q_lora_rank}" if model.mla.q_lora_rank else ""
    else:
        attention += f", {model.kv_heads} for keys and values"
    yield "Attention", attention + ", gated output" * model.attention_gate
    if window := model.window:
        windowed = [layer for layer in model.stack if layer.window] or model.stack
        heads = model.heads_of(windowed[0])
        own = f", with {heads.kv} KV heads of {heads.dim}" if window.kv_heads or window.head_dim else ""
        text = f"{window.size} tokens, in {len(windowed)} of {model.layers} layers{own}"
        yield "Chunks" if window.chunked else "Window", text
    if compression := model.compression:
        yield "Summaries", f"one for {compression.sparse_ratio} or for {compression.ratio} tokens"
    if indexer := model.indexer:
        yield "Indexer", f"{indexer.heads} heads of {indexer.head_dim}; a query reads {indexer.top_k} keys"


def _recurrent_lines(model: Model) -> Iterator[tuple[str, str]]:
    counts = Counter(layer.mixer for layer in model.stack)
    if mamba := model.mamba:
        sizes = f"{mamba.heads} heads of {mamba.head_dim}, state {mamba.state}, {mamba.groups} groups"
        yield "Mamba-2", f"{sizes}, in {counts['mamba']} of {model.layers} layers"
    if net := model.delta_net:
        sizes = f"{net.key_heads} key and {net.value_heads} value heads"
        sizes += f" of {net.key_head_dim} x {net.value_head_dim}"
        yield "Delta net", f"{sizes}, in {counts['delta_net']} of {model.layers} layers"


def _feed_forward_lines(model: Model) -> Iterator[tuple[str, str]]:
    gated, experts = "gated" if model.gated_mlp else "plain", model.experts
    if model.has_plain_mlp:
        yield "MLP", f"{gated}, {model.ffn_hidden} wide"
    if experts:
        text = f"{experts.top_k} of {experts.count}"
        text += f" and {experts.zero_count} that compute nothing" * bool(experts.zero_count)
        text += f", {gated}, {experts.ffn_hidden} wide" + f", on a latent of {experts.latent}" * bool(
            experts.latent
        )
        yield (
            "Experts",
            text + f"; shared experts {experts.shared_ffn_hidden} wide" * bool(experts.shared_ffn_hidden),
        )


def _description(model: Model) -> list[tuple[str, str]]:
    positions = "no" if model.position == "none" else model.position
    streams = f", in {model.residual_streams} residual streams" if model.residual_streams > 1 else ""
    lines = [
        ("Width", f"{model.hidden}{streams}, with {model.norm} and {positions} positions"),
        *_recurrent_lines(model),
        *(_attention_lines(model) if any(layer.attends for layer in model.stack) else ()),
        *_feed_forward_lines(model),
    ]
    lines.append(("Vocabulary", f"{model.vocab}, {'tied' if model.tied_embeddings else 'untied'} head"))
    if vision := model.vision:
        lines.append(
            ("Vision", f"{vision.layers} layers, {vision.hidden} wide, patches of {vision.patch} pixels")
        )
    blocks = distinct_blocks(model.blocks(Images()))
    return [
        *lines,
        ("Blocks", ", ".join(f"{block.count} x " * (block.count > 1) + block.name for block in blocks)),
    ]


def print_model(model: Model) -> None:
    parameters = count_parameters(model)
    say(f"{model.name}: {parameters.total:,} parameters, {parameters.active:,} active for each token")
    if parameters.mtp:
        say(f"Its MTP layers hold {parameters.mtp:,} more, which transformers does not count either.")
    say()
    for label, text in _description(model):
        say(f"{label + ':':<12}{text}")
    say()
    print_table(
        ("part", "parameters", "active", "share"),
        (
            (
                part.replace("_", " "),
                f"{count:,}",
                f"{parameters.active_by_part[part]:,}",
                f"{count / parameters.total:.1%}",
            )
            for part, count in parameters.by_part.items()
        ),
    )


def device_json(device: Device) -> dict[str, Any]:
    return {
        "name": device.name,
        "generation": device.generation,
        "memory_bytes": device.memory_bytes,
        "memory_bytes_per_s": device.memory_bytes_per_s,
        "peak_flops_per_s": dict(device.peaks),
        "devices_per_node": device.devices_per_node,
        "nvlink_domain": device.domain(),
        "usable_memory_bytes": device.usable_memory_bytes,
        "host_bytes_per_s": device.host_bytes_per_s,
        "kernel_rates": device_rates(device).source,
        "link": device.link,
        "mesh": device.mesh,
        "intra_node_bytes_per_s": device.intra_node_bytes_per_s,
        "inter_node_bytes_per_s": device.inter_node_bytes_per_s,
        "inter_node_assumed": device.inter_node_assumed,
        "cluster": device.cluster,
        "doubtful": list(device.doubtful),
        "note": device.note,
    }


def _figures(device: Device) -> dict[str, str | None]:
    """By their keys in a device file, with ? behind a doubtful one."""
    peaks = dict(device.peaks)
    figures = {
        "memory_gib": device.memory_bytes / GIB,
        "memory_gb_per_s": device.memory_bytes_per_s / 1e9,
        **{key: peaks[dtype] / 1e12 if dtype in peaks else None for dtype, key in PEAK_KEYS.items()},
        "intra_node_gb_per_s": device.intra_node_bytes_per_s / 1e9,
        "inter_node_gbit_per_device": device.inter_node_bytes_per_s * 8 / 1e9,
    }
    shown = {
        key: None if value is None else f"{value:g}{'?' * (key in device.doubtful)}"
        for key, value in figures.items()
    }
    if device.inter_node_assumed:
        shown["inter_node_gbit_per_device"] = f"{shown['inter_node_gbit_per_device']} assumed"
    return shown


def print_devices(devices: Sequence[Device]) -> None:
    headers = ("device", "GiB", "GB/s", *PEAK_KEYS, "in node GB/s", "network Gbit/s")
    print_table(headers, ((device.name, *_figures(device).values()) for device in devices))
    say()
    say("Peaks are dense TFLOP/s. Links are one way, for one device. A ? marks a doubtful figure.")
    say("Details: stagewise devices NAME. For your own device or cluster, see stagewise devices --help.")


def print_device(device: Device) -> None:
    facts = {
        "generation": device.generation,
        "cluster": device.cluster,
        "devices_per_node": device.devices_per_node,
        "nvlink_domain": device.nvlink_domain,
        "usable_memory_gib": f"{device.usable_memory_bytes / GIB:.4g}",
        "host_gb_per_s": f"{device.host_bytes_per_s / 1e9:g}{'?' * ('host_gb_per_s' in device.doubtful)}",
        "power_w": device.power_w,
        "sustained_tflops": device.sustained_flops_per_s and f"{device.sustained_flops_per_s / 1e12:g}",
        "link": device.link,
        "mesh": "true" if device.mesh else None,
        **_figures(device),
        "intra_node_latency_us": device.intra_node_latency_us,
        "inter_node_latency_us": device.inter_node_latency_us,
    }
    print_table(("key", device.name), ((key, value) for key, value in facts.items() if value), left=(0, 1))
    say()
    say(f"Peaks are dense, and links are one way. A ? marks a doubtful figure. {device.note}")
    say(rates_note(device))
