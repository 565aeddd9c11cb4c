"""The output of `models` and `devices`."""

from collections.abc import Sequence
from typing import Any

from pipeline.analytic.parameters import count_parameters
from pipeline.report.terminal import print_table, say
from pipeline.spec.device import PEAK_KEYS, Device
from pipeline.spec.model import Model, distinct_blocks, model_to_dict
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
    }


def _attention_kind(model: Model) -> str:
    if model.mla:
        return "MLA"
    return "MHA" if model.kv_heads == model.heads else "MQA" if model.kv_heads == 1 else "GQA"


def _features(model: Model) -> str:
    experts = model.experts and f"{model.experts.top_k} of {model.experts.count} experts"
    features = (experts, model.window and "window", model.mtp_layers and "MTP", model.vision and "vision")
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


def _description(model: Model) -> list[tuple[str, str]]:
    attention = f"{_attention_kind(model)}, {model.heads} heads of {model.head_dim}"
    if model.mla:
        attention += f" (values {model.v_head_dim}), KV rank {model.mla.kv_lora_rank}"
        attention += f", query rank {model.mla.q_lora_rank}" if model.mla.q_lora_rank else ""
    else:
        attention += f", {model.kv_heads} for keys and values"
    lines = [
        ("Width", f"{model.hidden}, with {model.norm} and {model.position} positions"),
        ("Attention", attention),
    ]
    if window := model.window:
        windowed = sum(model.layer_kind(name).window is not None for name in model.layer_names)
        lines.append(("Window", f"{window.size} tokens, in {windowed} of {model.layers} layers"))
    gated = "gated" if model.gated_mlp else "plain"
    if not model.experts or model.experts.dense_layers:
        lines.append(("MLP", f"{gated}, {model.ffn_hidden} wide"))
    if experts := model.experts:
        shared = f"; shared experts {experts.shared_ffn_hidden} wide" if experts.shared_ffn_hidden else ""
        lines.append(
            ("Experts", f"{experts.top_k} of {experts.count}, {gated}, {experts.ffn_hidden} wide{shared}")
        )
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
        "link": device.link,
        "mesh": "true" if device.mesh else None,
        **_figures(device),
        "intra_node_latency_us": device.intra_node_latency_us,
        "inter_node_latency_us": device.inter_node_latency_us,
    }
    print_table(("key", device.name), ((key, value) for key, value in facts.items() if value), left=(0, 1))
    say()
    say(f"Peaks are dense, and links are one way. A ? marks a doubtful figure. {device.note}")
