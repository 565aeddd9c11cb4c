"""The tab of `stagewise infer`."""

from typing import Any

import gradio as gr

from pipeline.accuracy.inference_engines import GENERIC, engine_presets
from pipeline.report import inference as words
from pipeline.report.html.page import Html, code_html, join, tag, tiles
from pipeline.spec.quantization import FORMATS, KV_BYTES
from pipeline.spec.serving import DEFAULT_STEP_TOKENS
from pipeline.store.inference import list_inference_calibrations
from pipeline.web.form import FORM_WIDTH, NOT_GIVEN, Form, Options, Updates
from pipeline.web.results import (
    command_html,
    hidden_plot,
    hint_html,
    logged_link,
    section_html,
    sentence,
    shown_plot,
)
from pipeline.web.site import Site
from pipeline.workflows.infer import record_inference, run_infer
from pipeline.workflows.inference.request import (
    ASSUMED_PRICE,
    DEFAULT_BATCH,
    MODES,
    OPEN_CONCURRENCY,
    RANKINGS,
    InferRequest,
)

_OWN = "the checkpoint's"
_RANKING_ONLY = ("devices", "rank_by")


def add_inference_tab(site: Site) -> None:
    form = Form(site, "infer")
    with gr.Row():
        with gr.Column(scale=0, min_width=FORM_WIDTH):
            _main_fields(form)
            estimate = gr.Button("Estimate", variant="primary")
            message = gr.HTML(elem_id="infer-message")
            with gr.Accordion("Latency targets, and the best layout", open=False):
                _ranking_fields(form)
                rank = gr.Button("Rank layouts", variant="primary")
            _further_fields(form)
            form.upload_fields()
            roofline = hidden_plot()
        with gr.Column():
            start = hint_html(
                "Choose a model and a device, then press Estimate. Give a concurrency to price "
                "continuous batching and get the engine's command; leave it empty for a static batch."
            )
            summary = gr.HTML(start, elem_id="infer-summary")
            link = gr.HTML(elem_id="infer-link")
            with gr.Row():
                plots = (roofline, hidden_plot(), hidden_plot())
            detail = gr.HTML(elem_id="infer-tables")

    def answer(options: Options, left_out: tuple[str, ...]) -> Updates:
        shows_detail = options.pop("detail", True)
        inference = run_infer(
            site.store, InferRequest(**{k: v for k, v in options.items() if k not in left_out})
        )
        return {
            link: logged_link(site, "inference", record_inference(site.store, inference)),
            summary: _summary(inference.result, shows_detail, form),
            detail: join(map(section_html, words.details(inference.result) if shows_detail else ())),
            # From the last, so that two figures take the two places beside the result.
            **{
                plot: shown_plot(*figure)
                for plot, figure in zip(reversed(plots), reversed(inference.figures().items()), strict=False)
            },
        }

    blank = {
        summary: "",
        link: "",
        detail: "",
        **{plot: gr.update(visible=False) for plot in plots},
    }
    form.on_click(estimate, lambda options: answer(options, _RANKING_ONLY), message, blank)
    form.on_click(rank, lambda options: answer({"devices": 0, **options}, ()), message, blank)


def _summary(result: dict[str, Any], shows_detail: bool, form: Form) -> Html:
    ranking, command = words.ranking(result), result.get("serve_command")
    warnings = [note for note in result["notes"] if note.startswith("Warning")]
    return join(
        (
            tag("h3", "Rank 1: " if ranking else None, words.title(result)),
            tag(
                "p",
                sentence(form.reword(" ".join(words.verdict(result)))),
                class_="fits" if result["fits"] and not result.get("missed_targets") else "too-large",
            ),
            form.notes(warnings),
            tiles(words.headline(result)),
            section_html(ranking) if ranking else None,
            join((tag("h4", "Start the engine"), code_html(command, "flags"))) if command else None,
            form.notes([words.evidence(result), *(note for note in result["notes"] if note not in warnings)]),
            command_html(result["command"] + ("" if shows_detail else " --no-detail")),
        )
    )


def _main_fields(form: Form) -> None:
    """A size that is typed stays fixed in a ranking, so each starts empty."""
    with gr.Group():
        form.model_and_device(InferRequest.model, InferRequest.device)
        with gr.Row():
            form.choice("mode", "Mode", MODES, InferRequest.mode)
            engines = [name for name in {**engine_presets(True), **engine_presets()} if name != GENERIC]
            form.choice("engine", "Engine", engines, NOT_GIVEN, empty="default")
        with gr.Row():
            form.text("concurrency", "Concurrency", empty=f"N or {OPEN_CONCURRENCY}")
            form.number("batch", "Static batch", empty=f"auto: {DEFAULT_BATCH}")
            form.number("seq_len", "Prompt tokens", InferRequest.seq_len)
            form.number("generate_len", "New tokens", InferRequest.generate_len)
        with gr.Row():
            form.number("tp", "Tensor (tp)", empty="auto")
            form.number("pp", "Pipeline (pp)", empty="auto")
            form.number("dp", "Replicas (dp)", empty="auto")
        with gr.Row():
            form.number("ep", "Experts (ep)", empty="auto")
            form.number("attention_dp", "Attention dp", empty="auto")
            form.number("price", "Device-hour price", empty=f"assumed: {ASSUMED_PRICE:g}", kind=float)
        with gr.Row():
            form.choice("weight_dtype", "Weight format", ("bf16", "fp16", *FORMATS), NOT_GIVEN, _OWN)
            form.choice("kv_dtype", "KV-cache format", KV_BYTES, NOT_GIVEN, _OWN)
        with gr.Row():
            form.number("bytes_per_param", "Bytes per parameter", empty="by format", kind=float)
            form.number("kv_bytes", "KV-cache bytes", empty="by format", kind=float)
            form.number("norm_bytes", "Norm bytes", InferRequest.norm_bytes, kind=float)
        with gr.Row():
            form.number("sp", "Sequence (sp)", 1)
            form.choice("zero", "ZeRO stage", range(4), InferRequest.zero)
        with gr.Row():
            form.add("kv_cache", gr.Checkbox, "Use the KV cache", True)
            form.add("detail", gr.Checkbox, "Detailed analysis", True)


def _further_fields(form: Form) -> None:
    with gr.Accordion("Efficiencies (shares of the peak) and cluster", open=False), gr.Group():
        with gr.Row():
            form.number("flops_efficiency", "FLOPs efficiency", empty="fitted", kind=float)
            form.number("memory_efficiency", "Memory efficiency", empty="fitted", kind=float)
        with gr.Row():
            form.number("intra_node_efficiency", "Intra-node efficiency", empty="fitted", kind=float)
            form.number("inter_node_efficiency", "Inter-node efficiency", empty="fitted", kind=float)
        with gr.Row():
            form.number("devices_per_node", "Devices per node", empty="the device's")
            form.number("max_batched_tokens", "Tokens a step", empty=f"{DEFAULT_STEP_TOKENS:,}")
            calibrations = list_inference_calibrations(form.site.store)
            form.choice("calibration", "Calibration", calibrations, NOT_GIVEN, empty="none")


def _ranking_fields(form: Form) -> None:
    with gr.Group():
        with gr.Row():
            form.number("devices", "Device budget", 8)
            form.choice("rank_by", "Rank by", RANKINGS, NOT_GIVEN, empty="default")
        with gr.Row():
            form.number("max_ttft_ms", "Max TTFT, ms", empty="any", kind=float)
            form.number("max_tpot_ms", "Max TPOT, ms", empty="any", kind=float)
            form.number("max_total_ms", "Max total, ms", empty="any", kind=float)
