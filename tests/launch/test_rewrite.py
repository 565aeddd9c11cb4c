"""Scripts are read, and rewritten, as real bash runs them."""

import random
import re
from dataclasses import replace

import pytest

from pipeline.frameworks.megatron_family import words_of
from pipeline.frameworks.registry import launchable
from pipeline.launch.rewrite import rewrite_script
from pipeline.launch.script import parse_script
from pipeline.spec.errors import InputError
from pipeline.spec.strategy import Layout, Strategy
from pipeline.workflows.script import read_script
from tests.launch.plans import SCRIPTS, TARGETS, problem_for, random_plan, run_bash

NAMES = sorted(path.name for path in SCRIPTS.iterdir())
TODAY = Strategy(Layout(tp=2, sp=True, etp=2, pp=4, dp=2, micro_batch=2, zero=1), (7, 9, 9, 7), (0,) * 4)
PLANNED = re.compile(
    r"--(.*parallel.*|.*batch-size(?<!rampup-batch-size)|recompute.*|overlap.*|tp-comm-overlap|.*-layers.*|num-layer-list"
    r"|cp-comm-type|megatron-fsdp-main-grads-dtype|use-ascend-mc2|no-gradient-accumulation-fusion|init-model-with-meta-device"
    r"|num-virtual.*|use-distributed-optimizer|use-megatron-fsdp|ckpt-format|nnodes|nproc.per.node|num_(nodes|gpus))"
)


def by_flag(words):
    """[(flag, values)], worked out apart from the code under test."""
    flags = [("", [])]
    for word in words:
        if word.startswith("--"):
            flag, equals, value = word.partition("=")
            flags.append((flag, [value] if equals else []))
        elif not word.endswith("per_stage.py") and not (flags[-1][1] and re.fullmatch(r"\d+(,\d+)+", word)):
            flags[-1][1].append(word)
    return flags


def others(words):
    return [values[1:] if PLANNED.fullmatch(flag) else [flag, *values] for flag, values in by_flag(words)]


def rewritten(code, strategy, target="megatron", variables=None, problem=None):
    problem = problem or problem_for(strategy, target, global_batch=256)
    script = parse_script(code, "train.sh", variables or {})
    return rewrite_script(script, variables or {}, problem, strategy)


@pytest.mark.parametrize("name", NAMES)
def test_reads_what_bash_passes(name, tmp_path):
    job = read_script(SCRIPTS / name)
    words, _ = run_bash(SCRIPTS / name, tmp_path, SLURM_NNODES="2")
    entry = next(index for index, word in enumerate(words) if word.endswith("pretrain_gpt.py"))
    assert list(job.arguments) == words[entry + 1 :]
    assert replace(job.strategy, layout=job.strategy.layout._replace(overlap=False, tp_overlap=None)) == TODAY
    assert (job.nodes, job.devices_per_node, job.recipe.global_batch, job.recipe.seq_len) == (2, 8, 256, 4096)
    assert (
        job.recipe.model.layers,
        job.recipe.model.ffn_hidden,
        job.recipe.model.vocab,
        job.recipe.dtype,
    ) == (32, 11008, 32000, "bf16")


@pytest.mark.parametrize("name", NAMES)
def test_bash_shows_each_planned_flag_once_and_all_else_as_before(name, tmp_path):
    rng, new = random.Random(name), tmp_path / "new.sh"
    before, _ = run_bash(SCRIPTS / name, tmp_path, SLURM_NNODES="2")
    code = (SCRIPTS / name).read_text()
    for turn, target in enumerate([*TARGETS, *["megatron"] * 5]):
        problem, strategy = random_plan(rng, target, layers=32)
        # Every other turn starts from the last result: an export must be fit to export into.
        new.write_text(rewritten(new.read_text() if turn % 2 else code, strategy, problem=problem).code)
        slurm_nodes = re.search(r"#SBATCH --nodes=(\d+)|$", new.read_text())[1] or ""
        after, connections = run_bash(new, tmp_path, SLURM_NNODES=slurm_nodes)

        passed = by_flag(after)
        for flag, values in by_flag(words_of(launchable(problem.job.target).settings(problem, strategy)))[1:]:
            assert {tuple(found) for other, found in passed if other == flag} == {tuple(values)}, (
                new.read_text()
            )
            was = [found for other, found in by_flag(before) if other == flag]
            assert [other for other, _ in passed].count(flag) == 1, (flag, was)
        assert list(filter(None, others(after))) == list(filter(None, others(before)))
        assert (dict(passed).get("--nnodes") or dict(passed)["--num_nodes"])[0] == str(problem.job.nodes)
        needed = launchable(problem.job.target).environment(problem, strategy.layout)
        assert not needed or (connections == "1") == ("1" in needed.values())
        assert "--overlap-param-gather" not in after or strategy.layout.zero

        back = read_script(new).strategy
        assert back.layout._replace(overlap=False, tp_overlap=None) == strategy.layout._replace(
            overlap=False, tp_overlap=None
        )
        assert (back.layers_per_chunk, back.recompute_layers) == (
            strategy.layers_per_chunk,
            strategy.recompute_layers,
        )


def changed_lines(before, after):
    old, new = before.splitlines(), after.splitlines()
    return [line.strip() for line in old if line not in new], [
        line.strip() for line in new if line not in old
    ]


def test_changes_the_variable_and_leaves_every_other_line():
    code = (SCRIPTS / "strings.sh").read_text()
    plan = Strategy(Layout(tp=1, pp=2, dp=16, micro_batch=2), (16, 16), (3, 3))
    assert changed_lines(code, rewritten(code, plan, "mindspeed@2.0.0").code) == (
        [
            "GPUS_PER_NODE=8; NNODES=2; NODE_RANK=0",
            "export TP=2",
            "PP=4",
            "--num-layer-list 7,9,9,7 \\",
            "--sequence-parallel \\",
            "--overlap-grad-reduce \\",
            "--overlap-param-gather \\",
            "--use-distributed-optimizer",
        ],
        [
            "GPUS_PER_NODE=8; NNODES=4; NODE_RANK=0",
            "export TP=1",
            "PP=2",
            "--recompute-granularity full \\",
            "--recompute-method block \\",
            "--recompute-num-layers 3 \\",
            "--overlap-grad-reduce",
        ],
    )


def test_a_script_that_launches_the_plan_is_left_as_it_is():
    code = (SCRIPTS / "strings.sh").read_text()
    assert rewritten(code, TODAY, "mindspeed").code == code


def test_a_variable_that_other_arguments_read_is_left_and_that_is_said():
    plan = Strategy(Layout(tp=4, sp=True, etp=4, pp=1, dp=4, micro_batch=2, zero=1), (32,), (0,))
    result = rewritten((SCRIPTS / "eval.sh").read_text(), plan)
    assert "tp=2; pp=1;" in result.code
    assert "--tensor-model-parallel-size 4 " in result.code
    assert "Line 8 is left" in result.notes[0]


def test_a_one_node_script_is_told_the_node_count(tmp_path):
    code = "torchrun --standalone --nproc_per_node 8 train.py --num-layers 32 --micro-batch-size 1\n"
    result = rewritten(code, TODAY)
    (tmp_path / "new.sh").write_text(result.code)
    assert run_bash("new.sh", tmp_path)[0][:5] == ["--nnodes", "2", "--nproc_per_node", "8", "train.py"]
    assert "node rank" in result.notes[0]


def test_tasks_follow_the_devices_where_slurm_starts_every_rank():
    code = (
        "#SBATCH -N1\n#SBATCH --ntasks=4\n#SBATCH --ntasks-per-node 4\nsrun python train.py --num-layers 32\n"
    )
    assert rewritten(code, TODAY).code.startswith(
        "#SBATCH -N2\n#SBATCH --ntasks=16\n#SBATCH --ntasks-per-node 8\n"
    )


def test_values_from_outside_are_replaced_where_they_come_in():
    code = "TP=$1\ntorchrun --nnodes $NODES t.py --num-layers 32 --tensor-model-parallel-size $TP\n"
    result = rewritten(code, TODAY, variables={"1": "8"}).code
    assert "TP=2\n" in result
    assert "--nnodes 2 " in result


def test_flags_that_may_or_may_not_be_passed_are_refused():
    code = "if [ -f x ]; then\n  SP=--sequence-parallel\nfi\ntorchrun t.py --num-layers 32 $SP\n"
    with pytest.raises(InputError, match=r"line 1: whether --sequence-parallel is passed.*--set SP="):
        rewritten(code, TODAY)


def test_a_plan_for_another_model_is_refused():
    with pytest.raises(InputError, match="line 2: --num-layers gives 40 layers, but the plan splits 32"):
        rewritten("torchrun t.py \\\n --num-layers 40\n", TODAY)
