"""The page and its three tabs."""

import json
from importlib.resources import files
from typing import Any

import gradio as gr

from pipeline.report.html.page import Html, join, tag
from pipeline.web.flops_tab import add_flops_tab
from pipeline.web.inference_tab import add_inference_tab
from pipeline.web.plan_fields import OPTIONS
from pipeline.web.plan_tab import PlanTab
from pipeline.web.site import Site

_DAY_S = 86_400
# A team shares the one login, so signing out must end this browser's session only.
_SIGN_OUT = "logout?all_session=false"


def build_page(site: Site) -> Any:
    with gr.Blocks(
        title="Stagewise", analytics_enabled=False, fill_width=True, delete_cache=(_DAY_S, _DAY_S)
    ) as page:
        sign_out = tag("a", "Sign out", href=_SIGN_OUT, class_="sign-out") if site.has_login else None
        gr.HTML(tag("h1", "Stagewise", tag("small", "Size a deployment, or plan a training run"), sign_out))
        with gr.Tab("Inference"):
            add_inference_tab(site)
        with gr.Tab("Training plans") as tab:
            PlanTab(site, tab)
        with gr.Tab("FLOPs and MFU"):
            add_flops_tab(site)
    return page


def own_file(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def head_html() -> Html:
    help_ = json.dumps({f"plan-{name}": option.help for name, (_, option) in OPTIONS.items()})
    script = f"{own_file('page.js')}\nstagewise.help = {help_};"
    return join((tag("style", Html(own_file("banner.css"))), tag("script", Html(script))))
