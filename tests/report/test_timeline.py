from dataclasses import replace
from itertools import pairwise

import pytest

from pipeline.report.plots.style import to_plotly
from pipeline.report.plots.timeline import MAX_DRAWN_PASSES, extent, replay, timeline_figure, timeline_figures
from pipeline.search.cost import price
from pipeline.spec.strategy import Layout, Strategy
from tests.history.values import JOB, make_profile, problem_of, strategy_of
from tests.search.cases import even_problem

PROBLEM = problem_of(make_profile())


@pytest.mark.parametrize("vpp", [1, 3])
def test_even_stages_give_the_textbook_bubble(vpp):
    """Narayanan et al. 2021: (m + (p - 1) / v) * (forward + backward)."""
    problem = even_problem(4, 8, 12)
    plan = price(problem, Strategy(Layout(pp=4, vpp=vpp), (3 // vpp,) * 4 * vpp, (0,) * 4))
    assert last_pass_s(replay(problem, plan, 8)) == pytest.approx((8 + 3 / vpp) * 3 * 3)


def last_pass_s(spans):
    return max(span.start_s + span.length_s for span in spans if span.of)


@pytest.mark.parametrize("schedule", ["zb-1p", "zb-v", "dualpipev"])
def test_a_zero_bubble_plan_is_drawn_as_long_as_it_is_priced(schedule):
    strategy = strategy_of([0, 4, 5, 3], recompute=1, vpp=2)
    plan = price(PROBLEM, replace(strategy, layout=strategy.layout._replace(schedule=schedule)))
    count = PROBLEM.job.micro_batches(strategy.layout)
    assert last_pass_s(replay(PROBLEM, plan, count)) == pytest.approx(plan.pipeline_time_s)
    assert "weight gradients" in {trace.name for trace in to_plotly(timeline_figure(PROBLEM, plan)).data}


@pytest.mark.parametrize(("split", "vpp"), [([12], 1), ([5, 4, 2, 1], 1), ([0, 4, 5, 3], 2)])
def test_each_stage_does_all_its_work_and_one_thing_at_a_time(split, vpp):
    plan = price(PROBLEM, strategy_of(split, recompute=1, vpp=vpp))
    spans = replay(PROBLEM, plan, 6)
    for stage in plan.stages:
        own = [span for span in spans if span.stage == stage.stage]
        work_s = 6 * stage.time_s + stage.gradient_sync_s + stage.optimizer_s
        assert sum(span.length_s for span in own) == pytest.approx(work_s)
        assert all(a.start_s + a.length_s <= b.start_s + 1e-12 for a, b in pairwise(own))


def test_a_huge_plan_is_drawn_in_part_with_its_slowest_stage():
    problem = problem_of(make_profile(layers=128), replace(JOB, nodes=32, global_batch=16384))
    split = [1] * 128
    split[37:40] = 3, 0, 0
    plan = price(problem, strategy_of(split, vpp=2, devices=64))
    shown = extent(problem, plan)
    assert (shown.micro_batches, shown.of_micro_batches) == (128, 16384)
    assert {0, 37, 63} <= set(shown.stages)
    drawn = to_plotly(timeline_figure(problem, plan))
    assert (
        sum(len(trace.x) for trace in drawn.data if trace.name in ("forward", "backward"))
        < 2 * MAX_DRAWN_PASSES
    )


def test_two_timelines_end_as_far_apart_as_their_steps_though_neither_is_drawn_whole():
    problem = problem_of(make_profile(), replace(JOB, global_batch=2048))
    plans = [price(problem, strategy_of(split)) for split in ([3, 3, 3, 3], [4, 2, 3, 3])]
    figures = timeline_figures([(problem, plan) for plan in plans])
    assert all(extent(problem, plan).micro_batches < extent(problem, plan).of_micro_batches for plan in plans)
    assert figures[0]["layout"]["xaxis"] == figures[1]["layout"]["xaxis"]
    time_axis = figures[0]["layout"]["xaxis"]
    cut_s = float(time_axis["ticktext"][-1].replace(",", "")) - time_axis["tickvals"][-1]
    assert cut_s > 0
    for plan, drawn in zip(plans, figures, strict=True):
        end_s = max(
            start + length
            for bars in drawn["data"]
            for start, length in zip(bars["base"], bars["x"], strict=True)
        )
        assert end_s + cut_s == pytest.approx(plan.step_time_s, rel=0.002)
