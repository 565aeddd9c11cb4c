"""Plans become flags, and the flags become the same plans."""

import os
import random
import subprocess
import sys
from dataclasses import replace

import pytest

from pipeline.frameworks.megatron import layout_string
from pipeline.frameworks.registry import launchable
from pipeline.launch import per_stage
from pipeline.launch.recipe import launch_recipe
from pipeline.spec.strategy import Layout, Strategy
from pipeline.workflows.script import read_script
from tests.launch.plans import TARGETS, problem_for, random_plan

WIDTHS = "--hidden-size 64 --num-attention-heads 8 --vocab-size 100"


@pytest.mark.parametrize("target", TARGETS)
def test_random_plans_read_back_the_same_with_each_layer_once(target, tmp_path):
    rng, path = random.Random(target), tmp_path / "launch.sh"
    for _ in range(40):
        dense, mtp = rng.choice([0, 0, 1, 3]), rng.choice([0, 1])
        problem, strategy = random_plan(rng, target, dense=dense, mtp=mtp)
        layers = problem.profile.layers
        experts = f"--num-experts 8 --first-k-dense-replace {dense}" if dense else ""
        model = f"pretrain_gpt.py --num-layers {layers} {WIDTHS} {experts}"
        path.write_text(launch_recipe(problem, strategy).launcher.replace('"$@"', model))

        job = read_script(path)

        assert job.strategy.layout._replace(dispatcher=None) == strategy.layout
        assert job.strategy.layers_per_chunk == strategy.layers_per_chunk
        assert job.strategy.recompute_layers == strategy.recompute_layers
        assert job.recipe.model.layers == sum(job.strategy.layers_per_chunk) == layers
        assert not dense or job.recipe.model.experts.dense_layers == tuple(range(dense))
        assert (job.nodes * job.devices_per_node, job.recipe.global_batch) == (problem.job.devices, 512)


def line(target, split, vpp=1, dense=0, mtp=0, counts=0, **layout):
    pp = len(split) // vpp
    strategy = Strategy(Layout(pp=pp, vpp=vpp, **layout), tuple(split), (counts,) * pp)
    return launch_recipe(problem_for(strategy, target, dense, mtp), strategy).flags_line


def test_forty_layers_on_sixteen_stages_take_a_layout_string():
    assert "layout 'Ett|(t*3|)*8(tt|)*6ttL'" in line("megatron", [2, *[3] * 8, *[2] * 7])


def test_an_older_core_takes_the_first_count_and_past_two_stages_the_last():
    assert "--decoder-first-pipeline-num-layers 4 --micro" in line("megatron@0.12", [4, 3])
    flags = line("megatron@0.12", [4, 5, 3])
    assert "--decoder-first-pipeline-num-layers 4 --decoder-last-pipeline-num-layers 3" in flags


def test_a_layout_string_comes_without_a_vpp_flag():
    flags = line("megatron", [1, 2, 2, 1], vpp=2, mtp=1)
    assert "'Et|tt|tt|tmL'" in flags
    assert "virtual" not in flags


def test_stages_may_hold_only_the_embedding_or_the_head():
    assert layout_string((0, 5, 0), 2) == "E|t*5|mmL"


def test_expert_tp_is_named_whenever_ep_is_above_one():
    assert "--expert-tensor-parallel-size 2" in line("megatron", [8], dense=1, tp=2, etp=2, ep=4, dp=4)


@pytest.mark.parametrize(
    ("counts", "mtp", "expected"),
    [(3, 0, "block --recompute-num-layers 3"), (5, 0, "uniform --recompute-num-layers 1"), (5, 1, "block")],
)
def test_uneven_stages_recompute_by_block_or_one_layer_at_a_time(counts, mtp, expected):
    assert f"--recompute-method {expected}" in line("megatron", [5, 2], counts=counts, mtp=mtp)


def test_deepseek_on_sixteen_mindspeed_stages_is_padded():
    flags = line("mindspeed", [*[4] * 13, 3, 3, 3], dense=3)
    assert "--num-layers 64 --noop-layers 55,59,63" in flags
    assert "--num-layer-list" not in flags


@pytest.mark.parametrize(
    ("layout", "generation", "expected"),
    [
        (Layout(tp=2), "hopper", ["1"]),
        (Layout(cp=2), "", ["1"]),
        (Layout(tp=2), "blackwell", []),
        (Layout(), "hopper", []),
        (Layout(tp=2, zero=3), "hopper", [None]),
    ],
)
def test_the_environment_follows_megatrons_check(layout, generation, expected):
    problem = problem_for(Strategy(layout, (4,), (0,)))
    problem = replace(problem, job=replace(problem.job, generation=generation))
    assert list(launchable(problem.job.target).environment(problem, layout).values()) == expected


@pytest.mark.parametrize(("rank", "count"), [(0, "4"), (7, "4"), (8, None), (23, "1")])
def test_each_rank_gets_the_count_of_its_stage(rank, count, tmp_path):
    (tmp_path / "train.py").write_text("import sys; print(*sys.argv[1:])")
    command = [sys.executable, per_stage.__file__, "--local-rank=0", "4,0,1", tmp_path / "train.py", "--bf16"]
    environment = os.environ | {"RANK": str(rank), "WORLD_SIZE": "24"}
    printed = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout
    recompute = f" --recompute-granularity full --recompute-method block --recompute-num-layers {count}"
    assert printed == f"--bf16 --local-rank=0{recompute if count else ''}\n"
