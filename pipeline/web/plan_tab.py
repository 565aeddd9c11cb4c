"""The tab of `stagewise search`, `show` and `export`."""

from pathlib import Path
from typing import Any

import gradio as gr

from pipeline.planning.options import PlanRequest
from pipeline.report.command_line import command_line
from pipeline.report.html.page import Html, join, tag, tiles
from pipeline.report.inference import Section
from pipeline.report.plan import compact, describe_job, fit_verdict, stage_tables
from pipeline.report.plots.search import memory_figure, pareto_figure
from pipeline.report.plots.timeline import extent, timeline_figure
from pipeline.report.terminal import duration, gib, short_id
from pipeline.spec.errors import StagewiseError
from pipeline.spec.result import Candidate, Search
from pipeline.store.profiles import list_profiles
from pipeline.web.form import FORM_WIDTH, NOT_GIVEN, PRIVATE, Form, Options, Updates
from pipeline.web.results import (
    code_html,
    command_html,
    hidden_plot,
    hint_html,
    notes_html,
    refusal_html,
    run_link_html,
    section_html,
    shown_plot,
)
from pipeline.web.site import Site
from pipeline.workflows.export import Export, export_candidate
from pipeline.workflows.plan import run_search
from pipeline.workflows.tracking import track_search

_SHOWN = 10
_SEQ_LEN = 8192
_PINS = ("tp", "pp", "vpp", "cp", "ep", "micro_batch", "zero", "recompute")
_ESTIMATE = ("none: estimate one from the model and device", NOT_GIVEN)
_STAGE_TITLES = ("Milliseconds per micro-batch; the last two columns are per step", "Memory in GiB")


class PlanTab:
    def __init__(self, site: Site, tab: Any) -> None:
        self.site, self.form, self.search_id = site, Form(site, "plan"), gr.State()
        with gr.Row():
            with gr.Column(scale=0, min_width=FORM_WIDTH):
                _fields(self.form)
                button = gr.Button("Search", variant="primary")
                message = gr.HTML(elem_id="plan-message")
                _pin_fields(self.form)
                self.form.upload_fields()
                self.pareto = hidden_plot()
            with gr.Column():
                self.ranking = gr.HTML(
                    hint_html("Describe the job, then press Search."), elem_id="plan-ranking"
                )
                self.link = gr.HTML(elem_id="plan-link")
                self.picked = gr.Dropdown(
                    label="Pick a candidate (type to filter)",
                    visible=False,
                    interactive=True,
                    elem_id="plan-candidate",
                )
                self.chosen = gr.HTML(elem_id="plan-chosen")
                self.download = gr.DownloadButton("Download the launch flags", visible=False, size="md")
        with gr.Row():
            self.memory, self.timeline = hidden_plot(), hidden_plot()
        self.stages = gr.HTML(elem_id="plan-stages", elem_classes="tables")
        self._connect(tab, button, message)

    def _connect(self, tab: Any, button: Any, message: Any) -> None:
        blank = {self.search_id: None, self.ranking: "", self.link: "", **self._no_candidate()}
        blank |= {output: gr.update(visible=False) for output in (self.picked, self.pareto)}
        searched = self.form.on_click(button, self._search, message, blank)
        searched.then(self._track, self.search_id, self.link, concurrency_id="mlflow", **PRIVATE)
        self.picked.input(self._show, [self.search_id, self.picked], list(self._no_candidate()), **PRIVATE)
        profile, *estimated = (self.form.fields[name] for name in ("profile", "model", "device", "seq_len"))
        tab.select(self._list_profiles, None, profile, **PRIVATE)
        profile.change(_use_profile, profile, estimated, **PRIVATE)

    def _no_candidate(self) -> Updates:
        hidden = {output: gr.update(visible=False) for output in (self.download, self.memory, self.timeline)}
        return {self.chosen: "", self.stages: "", **hidden}

    def _search(self, options: Options) -> Updates:
        for name in ("model", "device"):
            # These lists always hold a choice, which must not overrule a profile. An upload may.
            if "profile" in options and not Path(options.get(name, "")).is_absolute():
                options.pop(name, None)
        found = run_search(self.site.store, PlanRequest(**options))
        candidates, limit_bytes = found.result.candidates, found.problem.job.memory_limit_bytes
        updates = {
            self.search_id: found.search_id,
            self.ranking: _ranking(found, command_line("search", options)),
        }
        if not candidates:
            return updates
        choices = [(f"{each.rank}. {each.strategy.describe()}", each.rank) for each in candidates]
        return updates | {
            self.picked: gr.update(choices=choices, value=1, visible=True),
            self.pareto: shown_plot("Time against memory", pareto_figure(candidates, limit_bytes)),
            **self._show(found.search_id, 1),
        }

    def _show(self, search_id: str, rank: int) -> Updates:
        try:
            export = export_candidate(self.site.store, f"{search_id}:{rank}")
        except StagewiseError as error:
            return {**self._no_candidate(), self.chosen: refusal_html(error)}
        problem, plan = export.problem, export.candidate
        name = f"plan-{short_id(search_id)}-{rank}.{'sh' if export.is_script else 'txt'}"
        tables = zip(_STAGE_TITLES, stage_tables(plan), strict=True)
        drawn = extent(problem, plan)
        schedule = (
            f"Schedule, with {drawn.micro_batches} of the step's {drawn.of_micro_batches:,} micro-batches"
        )
        return {
            self.chosen: _candidate(export),
            self.download: gr.update(value=self.site.offer_download(name, export.text), visible=True),
            self.memory: shown_plot("Memory per stage", memory_figure(plan, problem.job.memory_limit_bytes)),
            self.timeline: shown_plot(schedule, timeline_figure(problem, plan)),
            self.stages: join(section_html(Section(title, *table, ())) for title, table in tables),
        }

    def _track(self, search_id: str | None) -> str:
        if search_id is None:
            return ""
        site = self.site
        return run_link_html(site, track_search(site.store, search_id, site.track, ui=site.mlflow_address))

    def _list_profiles(self) -> Any:
        stored = [
            (f"{each.info.name} ({each.info.source}, {short_id(each.profile_id)})", each.profile_id)
            for each in list_profiles(self.site.store)
        ]
        return gr.update(choices=[_ESTIMATE, *stored])


def _use_profile(profile: str) -> list[Any]:
    """The model, the device and the sequence length."""
    return [
        gr.update(interactive=not profile),
        gr.update(interactive=not profile),
        "" if profile else str(_SEQ_LEN),
    ]


def _ranking(search: Search, command: str) -> Html:
    def row(plan: Candidate) -> tuple[object, ...]:
        marks = {"tie": plan.tie, "Pareto": plan.pareto, "at risk": plan.at_risk}
        return (
            *(plan.rank, plan.strategy.describe(), compact(plan.strategy.layers_per_stage)),
            *(duration(plan.step_time_s), f"{plan.tokens_per_device_s:,.0f}", plan.mfu and f"{plan.mfu:.1%}"),
            *(gib(plan.peak_memory_bytes), ", ".join(mark for mark, holds in marks.items() if holds)),
        )

    candidates = search.result.candidates
    headers = ("rank", "strategy", "layers per stage", "step", "tokens/s a device", "MFU", "GiB", "")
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
            code_html(export.text.rstrip(), "flags"),
            notes_html(export.notes),
            command_html(f"stagewise show {reference}\nstagewise export {reference}"),
        )
    )


def _fields(form: Form) -> None:
    with gr.Group():
        form.add("profile", gr.Dropdown, "Stored profile", NOT_GIVEN, choices=[_ESTIMATE])
        form.model_and_device("llama3-70b", "h100-sxm-80gb")
        with gr.Row():
            form.number("seq_len", "Sequence length", _SEQ_LEN, empty="the profile's")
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
        form.add("overlap", gr.Checkbox, "Overlap traffic with compute", False)
