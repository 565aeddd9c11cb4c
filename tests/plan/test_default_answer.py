"""The default search: its variants, its recommendation, its screen, and what it says when nothing fits."""

import re
from dataclasses import replace
from itertools import product

import pytest

import pipeline
from pipeline.planning.options import PlanRequest
from pipeline.search.cost import price
from pipeline.search.legality import check_strategy
from pipeline.search.nearest import nearest_miss
from pipeline.search.search import search
from pipeline.spec.errors import InputError
from pipeline.spec.strategy import DISPATCHERS, Strategy
from pipeline.store.store import Store
from pipeline.workflows.resolve import resolve

DENSE = {"model": "llama3-8b", "device": "h100-sxm-80gb", "seq_len": 8192, "nodes": 2, "global_batch": 64}
MOE = DENSE | {
    "model": "qwen3-30b-a3b",
    "seq_len": 4096,
    "nodes": 4,
    "cp": 1,
    "tp": "1,2",
    "micro_batch": "1,2",
}
NARROW = {"cp": 1, "micro_batch": 1, "vpp": 1}


def words(options):
    return [word for name, value in options.items() for word in (f"--{name.replace('_', '-')}", value)]


def searched(home, **options):
    request = PlanRequest(**options)
    problem = resolve(Store(home), request).problem
    return problem, search(problem, request.space())


@pytest.mark.parametrize("limit", ["75GiB", "40GiB", "24GiB"])
def test_the_rounds_find_what_pinning_every_variant_finds(home, limit):
    job = MOE | {"memory_limit": limit, "pp": "1,2", "vpp": "1,2", "ep": "8,16", "micro_batch": 2, "zero": 1}
    request = PlanRequest(**job, alternatives=0, keep=1)
    problem, space = resolve(Store(home), request).problem, request.space()
    every = replace(
        space, dispatcher=DISPATCHERS, ep_overlap=(False, True), offload=("none", "optimizer", "activations")
    )
    modules = ("", "moe_act", "layernorm", "layernorm,moe_act", "moe")
    pinned = [
        search(problem, replace(every, overlap=overlap, recompute_modules=modules)).candidates[0].step_time_s
        for overlap in (False, True)
    ]
    assert search(problem, space).candidates[0].step_time_s == pytest.approx(min(pinned))


def test_no_overlap_leaves_every_variant_out(home):
    _, plain = searched(home, **MOE, overlap=False, alternatives=0)
    problem, default = searched(home, **MOE, alternatives=0)

    def variants(result):
        layouts = (each.strategy.layout for each in result.candidates)
        return {(x.overlap, x.ep_overlap, x.dispatcher, x.recompute_modules, x.offload) for x in layouts}

    assert variants(plain) == {(False, False, None, "", "none")}
    assert len(variants(default)) > 3 and default.candidates[0].step_time_s < plain.candidates[0].step_time_s
    assert not any(check_strategy(problem, each.strategy) for each in default.candidates)


def test_what_megatron_advises_against_needs_a_pin_or_an_empty_ranking(home):
    def fsdp_beside_tp(**options):
        result = searched(home, **DENSE | NARROW | {"alternatives": 0, "keep": "all"} | options)[1]
        layouts = [each.strategy.layout for each in result.candidates]
        return any(layout.zero > 1 and layout.tp > 1 for layout in layouts), " ".join(result.notes)

    assert not fsdp_beside_tp()[0]
    assert fsdp_beside_tp(zero=3)[0] and fsdp_beside_tp(device="b200-sxm-180gb")[0]
    found, notes = fsdp_beside_tp(model="llama3-70b", nodes=8, tp=2, pp=1, offload="none")
    assert found and "Nothing else fits" in notes


def test_the_recommendation_ties_is_safe_and_is_marked_everywhere(cli):
    found = pipeline.plan(**DENSE | NARROW | {"memory_limit": "45GiB", "track": "none"})
    (chosen,) = (each for each in found["candidates"] if each["recommended"])
    ties = [each for each in found["candidates"] if each["tie"] or each["rank"] == 1]
    assert chosen in ties and chosen["at_risk"] == all(each["at_risk"] for each in ties)
    assert [each["step_time_s"] for each in found["candidates"]] == sorted(
        c["step_time_s"] for c in found["candidates"]
    )
    stored = pipeline.query(
        "SELECT rank, recommended_rank FROM candidates JOIN searches USING (search_id) WHERE recommended"
    )
    assert stored == [{"rank": chosen["rank"], "recommended_rank": found["recommended_rank"]}]
    assert pipeline.show("last:recommended")["rank"] == chosen["rank"] and pipeline.show("last")["rank"] == 1


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_wide_memory_error_does_not_push_a_small_model_into_a_pipeline(home, nodes):
    """torchtitan's own config for this model is plain FSDP with selective recompute."""
    job = DENSE | {"nodes": nodes, "global_batch": 32 * nodes, "target": "torchtitan@0.2"}
    (chosen,) = (each.strategy for each in searched(home, **job)[1].candidates if each.recommended)
    layout = chosen.layout
    assert (layout.tp, layout.cp, layout.pp, layout.zero, chosen.recompute) == (1, 1, 1, 3, "selective")


@pytest.mark.parametrize("job", [DENSE | {"tokens": "1T", "price": 2, "deadline": "200d"}, MOE])
def test_the_answer_comes_first_and_fits_one_screen(cli, job):
    outcome = cli("search", *words(job))
    lines = outcome.out.splitlines()
    assert lines[0].startswith("Launch ") and lines[-1].startswith("Next: stagewise export ")
    assert len(lines) + len(outcome.err.splitlines()) <= 24 and max(map(len, lines)) <= 100
    chosen = cli("show", lines[-1].split()[3], "--json").json
    shown = re.search(r"about ([\d,]+) tokens/s a GPU \(±\d+%\)", outcome.out)[1]
    assert chosen["recommended"] and int(shown.replace(",", "")) == pytest.approx(
        chosen["tokens_per_device_s"], rel=0.005
    )
    assert "--precision fp8 would" in outcome.err and "candidates in" not in outcome.out


def test_an_ascend_device_suggests_mindspeed(cli):
    job = words(DENSE | NARROW | {"device": "910b-64gb"})
    assert "--target mindspeed" in " ".join(cli("search", *job).err.split())
    assert "--target mindspeed" not in " ".join(cli("search", *job, "--target", "mindspeed").err.split())


def test_when_nothing_fits_the_fewest_nodes_that_do_are_named(cli):
    job = DENSE | NARROW | {"model": "llama3-70b", "nodes": 1, "offload": "none", "global_batch": 48}
    outcome = cli("search", *words(job), code=1)
    assert outcome.out.startswith("Nothing fits") and "--memory-limit" not in outcome.out + outcome.err
    fewest = int(re.search(r"--nodes (\d+) \(the fewest\)", " ".join(outcome.out.split()))[1])
    fits = [bool(searched(None, **job | {"nodes": n, "keep": 1})[1].candidates) for n in range(2, fewest + 1)]
    assert fits == [False] * (fewest - 2) + [True]


def test_the_nearest_miss_of_a_search_in_which_others_fit_is_the_nearest(home):
    options = (
        DENSE
        | NARROW
        | {"pp": "1,2", "overlap": False, "keep": "all", "alternatives": 0, "memory_limit": "30GiB"}
    )
    problem, result = searched(home, **options)

    def least_bytes(layout):
        splits = [(32,)] if layout.pp == 1 else [(first, 32 - first) for first in range(33)]
        counts = [0] if layout.selective else [32]
        plans = (Strategy(layout, split, (count,) * layout.pp) for split, count in product(splits, counts))
        return min(price(problem, plan).peak_memory_bytes for plan in plans)

    needs = [least_bytes(each.layout) for each in result.rejections if each.reason == "memory"]
    assert result.candidates and len(needs) > 10
    assert nearest_miss(problem, "auto", result.rejections).peak_memory_bytes == pytest.approx(
        min(needs), abs=2**20
    )


def test_devices_are_compared_by_days_and_cost(cli):
    job = (
        DENSE | NARROW | {"device": "a100-sxm-80gb,h100-sxm-80gb", "nodes": "2,4", "price": "0.5,3", "pp": 1}
    )
    job |= {"tokens": "100B", "goodput": "80%", "deadline": "9d"}
    rows = pipeline.plan(**job, track="none")["sweep"]
    for row, price_per_hour in zip(rows, (0.5, 0.5, 3, 3), strict=True):
        hours = 1e11 / (64 * 8192) * row["step_time_s"] / 0.8 / 3600
        assert (row["days"], row["cost"]) == pytest.approx(
            (hours / 24, hours * 8 * row["nodes"] * price_per_hour)
        )
        assert row["days_low"] < row["days"] < row["days_high"]
        query = f"SELECT days, cost, device_hours FROM searches WHERE search_id = '{row['search_id']}'"
        assert pipeline.query(query) == [pytest.approx({k: row[k] for k in ("days", "cost", "device_hours")})]
    in_time = [row for row in rows if row["days"] <= 9]
    (cheapest,) = (row for row in rows if row["cheapest"])
    assert cheapest["cost"] == min(row["cost"] for row in in_time) > min(row["cost"] for row in rows)
    outcome = cli("search", *words(job))
    assert outcome.out.startswith(f"Cheapest within 9 days: {cheapest['nodes']} nodes of h100-sxm-80gb")
    assert outcome.err.count("--precision fp8") == 1


@pytest.mark.parametrize(
    "options",
    [
        {"deadline": "soon"},
        {"goodput": 90},
        {"price": "1,2,3"},
        {"price": -1},
        {"tokens": None, "deadline": "3d"},
    ],
)
def test_a_bad_budget_is_refused(options):
    with pytest.raises(InputError, match=f"--{list(options)[-1]}"):
        PlanRequest(**{"device": "a,b", "tokens": "1T"} | options)


def test_a_short_run_is_given_in_hours_and_a_chosen_optimizer_is_named(cli):
    options = words(DENSE | NARROW | {"tp": 2, "pp": 1, "tokens": "1B", "optimizer": "muon"})
    screen = " ".join(cli("search", *options).out.split())
    query = "SELECT days FROM candidates WHERE recommended"
    days = cli("sql", query, "--json").json[0]["days"]
    assert float(re.search(r"takes ([\d.]+) hours", screen)[1]) == pytest.approx(24 * days, rel=0.05)
    assert "the optimizer muon" in screen


def test_a_plan_that_offloads_the_optimizer_says_what_the_host_must_hold(cli):
    job = DENSE | NARROW | {"model": "llama3-70b", "nodes": 1, "tp": 8}
    outcome = cli("search", *words(job))
    assert "offload optimizer" in outcome.out.splitlines()[0]
    assert "about 1,051 GiB" in outcome.err  # 70.55 billion parameters, 16 bytes each.


@pytest.mark.parametrize("more", [{}, {"lora_rank": 16}])
def test_the_note_on_fsdp_is_about_the_recommended_plan(home, more):
    _, result = searched(home, **DENSE | {"seq_len": 4096, "nodes": 1, "tp": 1, "pp": 1, "cp": 1}, **more)
    zero = result.recommended.strategy.layout.zero
    named = re.findall(r"ZeRO (\d) needs Megatron FSDP, which", " ".join(result.notes))
    assert named == [str(zero)] * (zero > 1)
