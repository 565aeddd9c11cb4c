"""The tab of `stagewise flops`."""

from collections.abc import Mapping
from typing import Any

import gradio as gr

from pipeline.report.command_line import command_line
from pipeline.report.flops import flops_json
from pipeline.report.html.page import Html, join, tag, tiles
from pipeline.report.inference import Section
from pipeline.web.form import FORM_WIDTH, Form, Options, Updates
from pipeline.web.results import command_html, hint_html, section_html
from pipeline.web.site import Site
from pipeline.workflows.flops import FlopsRequest, flops_from_options


def add_flops_tab(site: Site) -> None:
    form = Form(site, "flops")
    with gr.Row():
        with gr.Column(scale=0, min_width=FORM_WIDTH):
            _fields(form)
            count = gr.Button("Count FLOPs", variant="primary")
            message = gr.HTML(elem_id="flops-message")
            form.upload_fields()
        with gr.Column():
            start = hint_html(
                "Press Count FLOPs. With a measured step time and its devices, you also get MFU."
            )
            summary = gr.HTML(start, elem_id="flops-summary")

    def answer(options: Options) -> Updates:
        given = {"model": "", "seq_len": None, **options, "home": site.store.home}
        result = flops_json(flops_from_options(given))
        return {summary: join((_summary(result, form), command_html(command_line("flops", options))))}

    form.on_click(count, answer, message, {summary: ""})


def _summary(result: Mapping[str, Any], form: Form) -> Html:
    figures = [
        ("Total", f"{result['total_flops']:.4e}", "FLOPs in one step"),
        ("Text decoder", f"{result['text_decoder_flops']:.4e}", "FLOPs for the batch"),
    ]
    if result["images_per_sequence"]:
        figures += [
            (
                "Image encoder",
                f"{result['image_encoder_flops']:.4e}",
                f"FLOPs an image, {result['vision_tower']}",
            ),
            (
                "Patches per image",
                f"{result['patches_per_image']:,}",
                f"{result['tokens_per_image']:,} tokens",
            ),
        ]
    if result["flops_per_device_s"] is not None:
        figures.append(("Per device", f"{result['flops_per_device_s'] / 1e12:.4g}", "TFLOP/s"))
    if result["mfu"] is not None:
        peak = f"of {result['peak_flops_per_device_s'] / 1e12:g} TFLOP/s, dense {result['dtype']}"
        figures += [
            ("MFU", f"{result['mfu']:.1%}", peak),
            ("HFU", f"{result['hfu']:.1%}", "recompute included"),
        ]
    rows = [
        (part["part"].replace("_", " "), f"{part['forward_flops']:.4e}", f"{part['backward_flops']:.4e}")
        for part in result["parts"]
    ]
    return join(
        (
            tag(
                "h3",
                f"{result['model']}: one step of {result['tokens']:,} tokens",
            ),
            tiles(figures),
            form.notes(result["notes"]),
            section_html(
                Section("Matrix products by part", ("part", "forward FLOPs", "backward FLOPs"), rows)
            ),
        )
    )


def _fields(form: Form) -> None:
    with gr.Group():
        form.model_and_device("kimi-k2.5", "h100-sxm-80gb", no_device="none")
        with gr.Row():
            form.numbers("seq_len", "Sequence lengths", 8192, "8192, or 4096 2500 700", small=False)
            form.number("global_batch", "Global batch", 16, empty="one of each length")
    with gr.Group():
        with gr.Row():
            form.number("images", "Images per sequence", empty="none")
            form.text("image_size", "Image size in pixels", empty="1024x1024")
        with gr.Row():
            form.number("image_min_pixels", "Least pixels", empty="the model's")
            form.number("image_max_pixels", "Most pixels", empty="the model's")
        form.add("train_vision", gr.Checkbox, "Train the vision tower (else it is frozen)", False)
    with gr.Group(), gr.Row():
        form.number("step_time", "Measured step, s", empty="for MFU", kind=float)
        form.number("devices", "Devices in that step", empty="for MFU")
        form.choice("recompute", "Recompute", ("none", "selective", "full"), FlopsRequest.recompute)
