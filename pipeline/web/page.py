"""The page and its three tabs."""

from typing import Any

import gradio as gr

from pipeline.report.html.page import tag
from pipeline.web.flops_tab import add_flops_tab
from pipeline.web.inference_tab import add_inference_tab
from pipeline.web.plan_tab import PlanTab
from pipeline.web.site import Site

_DAY_S = 86_400


def build_page(site: Site) -> Any:
    with gr.Blocks(
        title="Stagewise", analytics_enabled=False, fill_width=True, delete_cache=(_DAY_S, _DAY_S)
    ) as page:
        gr.HTML(tag("h1", "Stagewise", tag("small", "Size a deployment, or plan a training run")))
        with gr.Tab("Inference"):
            add_inference_tab(site)
        with gr.Tab("Training plans") as tab:
            PlanTab(site, tab)
        with gr.Tab("FLOPs and MFU"):
            add_flops_tab(site)
    return page
