"""The result of `infer` in words and tables, for the terminal and for the web page."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pipeline.report.inference_json import layout_words
from pipeline.report.terminal import duration, gib, print_table, say
from pipeline.spec.units import GIB, MIB

Result = Mapping[str, Any]
_PHASES = ("prefill", "decode")
_STATE_KEYS = ("weight_bytes", "gradient_bytes", "optimizer_bytes", "activation_bytes", "workspace_bytes")


class Section(NamedTuple):
    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[object]]
    left: tuple[int, ...] = (0,)


def _size(size_bytes: float) -> str:
    return f"{size_bytes / GIB:,.2f} GiB" if size_bytes >= GIB else f"{size_bytes / MIB:,.1f} MiB"


def _ms(time_ms: float) -> str:
    return duration(time_ms / 1e3)


def _words(key: str) -> str:
    return key.removesuffix("_bytes").replace("_", " ")


def _is_continuous(result: Result) -> bool:
    return result.get("batching") == "continuous"


def title(result: Result) -> str:
    if _is_continuous(result):
        replicas = f"{result['dp']:,} replicas of " if result["dp"] > 1 else ""
        return (
            f"{result['model']} on {result['devices']:,} x {result['device']} "
            f"({replicas}{layout_words(result)}), "
            f"{result['concurrency']:,} requests of {result['seq_len']:,} + "
            f"{result['generate_len']:,} new tokens"
        )
    layout = "tp {tp}, pp {pp}, dp {dp}".format_map(result)
    if max(result.get("ep", 1), result.get("attention_dp", 1)) > 1:
        layout += ", ep {ep}, attention dp {attention_dp}".format_map(result)
    new = f" + {result['generate_len']:,} new" if result["mode"] == "inference" else ""
    work = f"batch {result['batch']:,} of {result['seq_len']:,}{new} tokens"
    return f"{result['model']} on {result['devices']:,} x {result['device']} ({layout}), {work}"


def verdict(result: Result) -> list[str]:
    """Whether it fits, and what would."""
    needed, limit = result["peak_memory_bytes"], result["memory_limit_bytes"]
    if result["fits"]:
        lines = [f"It fits: {gib(needed)} of the {gib(limit)} GiB that a device offers."]
    else:
        lines = [
            f"It does not fit: a device needs {gib(needed)} GiB of {gib(limit)}. Times are as if it did."
        ]
        fixes = [
            f"{fix['options']} ({gib(fix['peak_memory_bytes'])} GiB)" for fix in result.get("would_fit", ())
        ]
        if fixes:
            lines.append(f"It would fit with any one of: {'; '.join(fixes)}.")
        elif result["mode"] == "inference":
            lines.append("No layout would hold it. It needs shorter sequences, or a device with more memory.")
        else:
            lines.append("`stagewise search` finds the plans that do, with recompute and sharding.")
    if least := result.get("smallest_tp"):
        lines[-1] += (
            f" The smallest tp that fits{' without attention dp' * (result['attention_dp'] > 1)} is {least}."
        )
    if missed := result.get("missed_targets"):
        lines.append(
            f"It misses the target for {' and '.join(missed)}. Give --devices to rank layouts that meet it."
        )
    elif missed is not None:
        lines.append("It meets the latency targets.")
    return lines


def headline(result: Result) -> list[tuple[str, str, str]]:
    """Each as its name, its value and a remark."""
    rates = [
        (
            "Throughput",
            f"{result['tokens_per_s']:,.1f} tokens/s",
            f"{result['tokens_per_device_s']:,.1f} a device",
        ),
        (
            "Cost per 1,000 tokens",
            f"{result['cost_per_1k_tokens']:.3g}",
            f"at {result['price']:g} a device-hour",
        ),
    ]
    counts = (
        "Parameters",
        f"{result['parameters'] / 1e9:,.2f} B",
        f"{result['active_parameters'] / 1e9:,.2f} B active",
    )
    if result["mode"] == "training":
        step = ("Training step", duration(result["step_time_s"]), f"MFU {result['mfu']:.1%}")
        return [
            step,
            *rates,
            ("Peak memory", _size(result["peak_memory_bytes"]), "on the fullest device"),
            counts,
        ]
    if _is_continuous(result):
        return _serving_headline(result)
    activations = f"activations {_size(result['activation_bytes'])}"
    return [
        ("Time to first token", _ms(result["ttft_ms"]), "reading the prompts"),
        ("Time per later token", _ms(result["tpot_ms"]), "on average"),
        ("Total latency", _ms(result["total_ms"]), f"{result['total_flops']:.3g} FLOPs a replica"),
        *rates,
        _weights(result),
        ("KV cache per device", _size(result["kv_cache_bytes"]), activations),
        ("Largest batch", f"{result['max_batch']:,}", f"room for {result['max_tokens']:,} tokens"),
    ]


def _weights(result: Result) -> tuple[str, str, str]:
    stored = f" in {result['weight_dtype']}" if result.get("quantization") else ""
    return (
        "Weights per device",
        _size(result["weight_bytes"]),
        f"{result['parameters'] / 1e9:,.2f} B parameters{stored}",
    )


def _serving_headline(result: Result) -> list[tuple[str, str, str]]:
    steady = (
        "once a request is admitted"
        if result["offline"]
        else f"{_ms(result['steady_ttft_ms'])} after the opening burst"
    )
    return [
        (
            "Cost per million",
            f"{result['cost_per_million_tokens']:,.3f}",
            f"new tokens, at {result['price']:g} a device-hour",
        ),
        (
            "Throughput",
            f"{result['tokens_per_s']:,.0f} tokens/s",
            f"{result['tokens_per_device_s']:,.1f} a device",
        ),
        ("Time to first token", _ms(result["ttft_ms"]), steady),
        (
            "Time per output token",
            _ms(result["tpot_ms"]),
            f"{result['tokens_per_user_s']:,.1f} tokens/s a user",
        ),
        _weights(result),
        (
            "KV cache per device",
            _size(result["kv_cache_bytes"]),
            f"{result['kv_dtype'] or 'in use'}, of {_size(result['cache_pool_bytes'])}",
        ),
        ("Running at once", f"{result['batch']:,}", f"a replica, with room for {result['max_batch']:,}"),
    ]


def _checked(result: Result) -> str:
    """An error is quoted only from runs of the same kind."""
    if unlike := result.get("constants_unchecked_for"):
        return f". No error is quoted, since none of those covers {' or '.join(unlike)}"
    errors = {"total latency": result["constants_error"]}
    if _is_continuous(result):
        errors = {
            "the time per output token": result["constants_error"],
            "the first token": result["constants_ttft_error"],
        }
        errors = {"throughput": result["constants_throughput_error"]} if result["offline"] else errors
    known = [f"{error:.1%} in {what}" for what, error in errors.items() if error is not None]
    return f"; on runs left out of that fit the median error was {' and '.join(known)}" if known else ""


def evidence(result: Result) -> str:
    """Where the figures came from."""
    if result["mode"] == "training":
        return "These are estimates from the spec sheet, by the cost model of `stagewise simulate`."
    origin = f"the calibration {result['calibration']!r}" if result["calibration"] else "the presets"
    batching = "continuous batching" if _is_continuous(result) else "a static batch"
    return (
        f"These are estimates for {batching}, with the {result['engine']} constants of {origin}, "
        f"fitted to {result['constants_runs']:,} run(s){_checked(result)}."
    )


def _serving_ranking(result: Result) -> Section:
    rows = [
        (
            *(row[key] for key in ("rank", "tp", "pp", "ep", "attention_dp", "dp", "devices")),
            f"{row['concurrency']:,}",
            f"{row['ttft_ms']:,.0f}",
            f"{row['tpot_ms']:,.1f}",
            f"{row['tokens_per_device_s']:,.0f}",
            f"{row['cost_per_million_tokens']:,.3f}",
        )
        for row in result["ranking"]
    ]
    headers = (
        "rank",
        "tp",
        "pp",
        "ep",
        "attn dp",
        "replicas",
        "devices",
        "requests",
        "TTFT ms",
        "TPOT ms",
        "tok/s/device",
        "cost/1M",
    )
    return Section(f"The best by {result['rank_by']}, each layout at its best load", headers, rows, ())


def ranking(result: Result) -> Section | None:
    if "ranking" not in result:
        return None
    if _is_continuous(result):
        return _serving_ranking(result)
    rows = [
        (
            *(row[key] for key in ("rank", "tp", "pp", "dp", "batch", "devices")),
            *(f"{row[key]:,.1f}" for key in ("ttft_ms", "tpot_ms", "total_ms", "tokens_per_s")),
            f"{row['cost_per_1k_tokens']:.3g}",
            gib(row["peak_memory_bytes"]),
        )
        for row in result["ranking"]
    ]
    headers = (
        "rank",
        "tp",
        "pp",
        "dp",
        "batch",
        "devices",
        "first ms",
        "later ms",
        "total ms",
        "tokens/s",
        "cost/1k",
        "GiB",
    )
    return Section(f"The best by {result['rank_by']}, each layout at its best batch", headers, rows, ())


def details(result: Result) -> list[Section]:
    active = result["active_parameters_by_part"]
    parts = [
        (_words(part), f"{count:,}", f"{active[part]:,}")
        for part, count in result["parameters_by_part"].items()
    ]
    parts.append(("total", f"{result['parameters']:,}", f"{result['active_parameters']:,}"))
    parameters = Section("Parameters", ("part", "all", "active for a token"), parts)
    if result["mode"] == "training":
        return [
            _memory(result["step"]["stages"], _STATE_KEYS),
            _step_times(result["step"]["stages"]),
            parameters,
        ]
    memory = _memory(result["stages"], ("weight_bytes", "kv_cache_bytes", "activation_bytes"))
    constants = [(_words(name), f"{value:.4g}") for name, value in result["constants"].items()]
    return [
        *([_steps(result)] if _is_continuous(result) else [_parts(result), _operations(result)]),
        memory,
        parameters,
        Section("Constants", ("name", "value"), constants),
    ]


def _memory(stages: Sequence[Result], keys: Sequence[str]) -> Section:
    rows = [
        (index, stage["layers"], *(_size(stage[key]) for key in keys)) for index, stage in enumerate(stages)
    ]
    return Section("Memory on a device", ("stage", "layers", *map(_words, keys)), rows)


def _step_times(stages: Sequence[Result]) -> Section:
    keys = ("forward_s", "backward_s", "send_s", "gradient_sync_s", "optimizer_s")
    rows = [(index, *(duration(stage[key]) for key in keys)) for index, stage in enumerate(stages)]
    headers = ("stage", *(_words(key.removesuffix("_s")) for key in keys))
    return Section("Time: the first three for a micro-batch, the others for a step", headers, rows)


def _steps(result: Result) -> Section:
    decode, prefill = result["decode_step_ms"], result["prefill_step_ms"]
    rows = [
        (
            _words(part),
            *(
                cell
                for step in (decode, prefill)
                for cell in (f"{step[part]:,.2f}", f"{step[part] / sum(step.values()):.1%}")
            ),
        )
        for part in decode
        if prefill[part]
    ]
    rows.append(("total", f"{sum(decode.values()):,.2f}", "", f"{sum(prefill.values()):,.2f}", ""))
    headers = ("part", "decode only, ms", "share", "with prompts, ms", "share")
    return Section(f"One step; {result['prefill_step_share']:.1%} of them read prompts", headers, rows)


def _parts(result: Result) -> Section:
    def cells(phase: Result, part: str) -> tuple[str, str, str | None]:
        times, flops = phase["time_ms_by_part"], phase["flops_by_part"].get(part)
        return f"{times[part]:,.3f}", f"{times[part] / sum(times.values()):.1%}", flops and f"{flops:.3e}"

    prefill, decode = (result[phase] for phase in _PHASES)
    used = [part for part, time_ms in prefill["time_ms_by_part"].items() if time_ms]
    rows = [(_words(part), *cells(prefill, part), *cells(decode, part)) for part in used]
    headers = ("part", "first token ms", "share", "FLOPs", "later token ms", "share", "FLOPs")
    return Section("Time and FLOPs by part", headers, rows)


def _operations(result: Result) -> Section:
    def cells(op: Result | None) -> tuple[str | None, ...]:
        if op is None:
            return None, None, None  # A recurrent layer runs other operations on a prompt than on one token.
        intensity = f"{op['flops'] / op['moved_bytes']:,.1f}" if op["flops"] and op["moved_bytes"] else None
        return f"{op['time_ms']:,.3f}", intensity, op["bound"]

    first, later = ({(op["name"], op["part"]): op for op in result[phase]["operations"]} for phase in _PHASES)
    rows = [(_words(key[0]), *cells(first.get(key)), *cells(later.get(key))) for key in first | later]
    headers = (
        "operation",
        "first token ms",
        "FLOPs/byte",
        "bound by",
        "later token ms",
        "FLOPs/byte",
        "bound by",
    )
    return Section("Operations, over all layers", headers, rows)


def _print_section(section: Section) -> None:
    say(section.title)
    print_table(section.headers, section.rows, section.left)
    say()


def print_inference(result: Result, detail: bool) -> None:
    ranked, is_answer_first = ranking(result), _is_continuous(result)
    if ranked and not is_answer_first:
        _print_section(ranked)
    say(("Rank 1: " if ranked else "") + title(result))
    for line in verdict(result):
        say(line)
    say()
    for name, value, remark in headline(result):
        say(f"{name:<22}{value:>20}  {remark}")
    say()
    if ranked and is_answer_first:
        _print_section(ranked)
    if command := result.get("serve_command"):
        print(f"{command}\n")  # Not wrapped, so that it can be pasted.
    for section in details(result) if detail else ():
        _print_section(section)
    say(evidence(result))
