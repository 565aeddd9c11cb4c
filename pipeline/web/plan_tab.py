"""The tab of `stagewise search`, `show` and `export`."""

from typing import Any

import gradio as gr

from pipeline.report.command_line import command_line
from pipeline.report.html_page import Html, join, tag, tiles
from pipeline.report.inference import Section
from pipeline.report.plan import compact, describe_job, fit_verdict, stage_tables
from pipeline.report.plot_style import to_plotly
from pipeline.report.plot_timeline import timeline_figure
from pipeline.report.plots import memory_figure, pareto_figure
from pipeline.report.terminal import duration, gib
from pipeline.spec.errors import StagewiseError
from pipeline.spec.result import Candidate, Search
from pipeline.store.profiles import list_profiles
from pipeline.web.form import (
    NOT_GIVEN,
    PRIVATE,
    Form,
    Options,
    Updates,
    command_html,
    hint_html,
    notes_html,
    refusal_html,
    run_link_html,
    section_html,
)
from pipeline.web.site import Site
from pipeline.workflows.export import Export, export_candidate
from pipeline.workflows.plan import run_search
from pipeline.workflows.request import PlanRequest
from pipeline.workflows.tracking import track_search

_SHOWN = 30
_PINS = ("tp", "pp", "vpp", "cp", "ep", "micro_batch", "zero")
_ESTIMATE = ("none: estimate one from the model and device", NOT_GIVEN)
_STAGE_TITLES = ("Milliseconds per micro-batch; the last two columns are per step", "Memory in GiB")


def add_plan_tab(site: Site, tab: Any) -> None:
    form = Form(site, "plan")
    with gr.Row():
        with gr.Column(scale=0, min_width=470):
            _fields(form)
            button = gr.Button("Search", variant="primary")
            message = gr.HTML(elem_id="plan-message", padding=False)
            _pin_fields(form)
            form.upload_fields()
            pareto = gr.Plot(label="Time against memory", visible=False)
        with gr.Column():
            start = hint_html("Describe the job, then press Search.")
            ranking = gr.HTML(start, elem_id="plan-ranking", padding=False)
            link = gr.HTML(elem_id="plan-link", padding=False)
            picked = gr.Dropdown(
                label="Pick a candidate", visible=False, interactive=True, elem_id="plan-candidate"
            )
            chosen = gr.HTML(elem_id="plan-chosen", padding=False)
            download = gr.DownloadButton("Download the launch flags", visible=False)
            with gr.Row():
                memory = gr.Plot(label="Memory per stage", visible=False, min_width=320)
                timeline = gr.Plot(label="Pipeline timeline", visible=False, min_width=320)
            stages = gr.HTML(elem_id="plan-stages", padding=False)
    stored = gr.State()

    def search(options: Options) -> Updates:
        if "profile" in options:
            # The lists always hold a choice, which must not overrule what the profile says of itself.
            options = {name: value for name, value in options.items() if name not in ("model", "device")}
        found = run_search(site.store, PlanRequest(**options))
        candidates, limit_bytes = found.result.candidates, found.problem.job.memory_limit_bytes
        updates = {stored: found.search_id, ranking: _ranking(found, command_line("search", options))}
        if not candidates:
            return updates
        choices = [(f"{each.rank}. {each.strategy.describe()}", each.rank) for each in candidates]
        return updates | {
            picked: gr.update(choices=choices, value=1, visible=True),
            pareto: gr.update(value=to_plotly(pareto_figure(candidates, limit_bytes)), visible=True),
            **show(found.search_id, 1),
        }

    def show(search_id: str, rank: int) -> Updates:
        try:
            export = export_candidate(site.store, f"{search_id}:{rank}")
        except StagewiseError as error:
            return {**hidden, chosen: refusal_html(error), stages: ""}
        problem, candidate = export.problem, export.candidate
        name = f"plan-{search_id[:8]}-{rank}.{'sh' if export.is_script else 'txt'}"
        sections = (
            Section(title, *each, ())
            for title, each in zip(_STAGE_TITLES, stage_tables(candidate), strict=True)
        )
        return {
            chosen: _candidate(export),
            download: gr.update(value=site.offer_download(name, export.text), visible=True),
            memory: gr.update(
                value=to_plotly(memory_figure(candidate, problem.job.memory_limit_bytes)), visible=True
            ),
            timeline: gr.update(value=to_plotly(timeline_figure(problem, candidate)), visible=True),
            stages: join(map(section_html, sections)),
        }

    def track(search_id: str | None) -> str:
        if search_id is None:
            return ""
        return run_link_html(site, track_search(site.store, search_id, site.track, ui=site.mlflow_address))

    def list_stored() -> Any:
        stored_profiles = [
            (f"{each.info.name} ({each.info.source}, {each.profile_id[:8]})", each.profile_id)
            for each in list_profiles(site.store)
        ]
        return gr.update(choices=[_ESTIMATE, *stored_profiles])

    def use_profile(profile: str) -> list[Any]:
        return [
            gr.update(interactive=not profile),
            gr.update(interactive=not profile),
            "" if profile else "8192",
        ]

    hidden = {output: gr.update(visible=False) for output in (download, memory, timeline)}
    blank = {stored: None, **dict.fromkeys((ranking, link, chosen, stages), ""), **hidden}
    blank |= {output: gr.update(visible=False) for output in (picked, pareto)}
    form.on_click(button, search, message, blank).then(
        track, stored, link, concurrency_id="mlflow", **PRIVATE
    )
    picked.input(show, [stored, picked], [chosen, stages, *hidden], **PRIVATE)
    profile = form.fields["profile"]
    tab.select(list_stored, None, profile, **PRIVATE)
    profile.change(
        use_profile, profile, [form.fields[name] for name in ("model", "device", "seq_len")], **PRIVATE
    )


def _ranking(search: Search, command: str) -> Html:
    def row(plan: Candidate) -> tuple[object, ...]:
        marks = {"tie": plan.tie, "Pareto": plan.pareto, "at risk": plan.at_risk}
        return (
            *(plan.rank, plan.strategy.describe(), compact(plan.strategy.layers_per_stage)),
            *(duration(plan.step_time_s), f"{plan.tokens_per_device_s:,.0f}", plan.mfu and f"{plan.mfu:.1%}"),
            *(gib(plan.peak_memory_bytes), ", ".join(mark for mark, holds in marks.items() if holds)),
        )

    candidates = search.result.candidates
    headers = ("rank", "strategy", "layers per stage", "step", "tokens/device/s", "MFU", "GiB", "")
    title = f"The best {min(_SHOWN, len(candidates))} of {len(candidates):,} candidates"
    best = Section(title, headers, list(map(row, candidates[:_SHOWN])), (1, 2, 7))
    return join(
        (
            tag("h3", describe_job(search.problem)),
            section_html(best) if candidates else tag("p", "Nothing fits.", class_="too-large"),
            notes_html(search.result.notes),
            command_html(command),
        )
    )


def _candidate(export: Export) -> Html:
    plan, reference = export.candidate, f"{export.search_id}:{export.candidate.rank}"
    likely = f"likely {duration(plan.step_time_low_s)} to {duration(plan.step_time_high_s)}"
    figures = (
        (f"Predicted step, rank {plan.rank}", duration(plan.step_time_s), likely),
        ("Tokens per device and second", f"{plan.tokens_per_device_s:,.0f}", f"from {plan.label} figures"),
        (
            "Peak memory",
            f"{gib(plan.peak_memory_bytes)} GiB",
            f"of {gib(export.problem.job.memory_limit_bytes)} GiB",
        ),
    )
    return join(
        (
            tag("p", fit_verdict(export.problem, plan), class_="fits"),
            tiles(figures),
            tag("h4", "Launch flags"),
            tag("pre", export.text.rstrip(), class_="command flags"),
            notes_html(export.notes),
            command_html(f"stagewise show {reference}\nstagewise export {reference}"),
        )
    )


def _fields(form: Form) -> None:
    with gr.Group():
        form.add("profile", gr.Dropdown, "Stored profile", NOT_GIVEN, choices=[_ESTIMATE])
        form.model_and_device("llama3-70b", "h100-sxm-80gb")
        with gr.Row():
            form.number("seq_len", "Sequence length", 8192, empty="the profile's")
            form.number("global_batch", "Global batch", 512)
        with gr.Row():
            form.number("nodes", "Nodes", 8)
            form.number("devices_per_node", "Devices per node", empty="the device's")
        with gr.Row():
            form.text("memory_limit", "Memory limit", empty="such as 72GiB")
            form.text("target", "Framework", empty="such as megatron@0.15")


def _pin_fields(form: Form) -> None:
    with gr.Accordion("Narrow the search (a value, or a list such as 2,4)", open=False), gr.Group():
        with gr.Row():
            for name in _PINS:
                form.text(name, name.replace("_", "-"), empty="any")
        with gr.Row():
            form.number("images", "Images per sequence", empty="none")
            form.text("image_size", "Image size in pixels", empty="1024x1024")
