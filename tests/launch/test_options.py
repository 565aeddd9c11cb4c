"""Precision, optimizer, dispatcher, offload and CUDA graphs in scripts, logs and rewrites."""

import random
import shlex

import pytest

from pipeline.analytic.parameters import count_parameters
from pipeline.frameworks.registry import launchable
from pipeline.ingest.megatron.log import read_log
from pipeline.launch.recipe import launch_recipe
from pipeline.launch.rewrite import rewrite_script
from pipeline.launch.script import parse_script
from pipeline.search.legality import check_strategy
from pipeline.spec.errors import InputError
from pipeline.spec.recipe import Training, training_of
from pipeline.spec.strategy import Layout, Strategy
from pipeline.workflows.catalog import find_model
from pipeline.workflows.script import read_script
from tests.accuracy.logs import dump, steps
from tests.launch.plans import CASES, run_bash
from tests.launch.real_cases import MODELS, legal_plan, problem_of

ASCEND_MOE = """NPUS_PER_NODE=8
torchrun --nnodes 8 --nproc_per_node 8 pretrain_gpt.py --num-layers 32 --noop-layers 30,31 \\
    --hidden-size 2048 --num-attention-heads 16 --vocab-size 32000 --swiglu --bf16 --use-flash-attn \\
    --untie-embeddings-and-output-weights --num-experts 64 --first-k-dense-replace 3 --moe-grouped-gemm \\
    --seq-length 4096 --micro-batch-size 1 --global-batch-size 1024 --use-distributed-optimizer \\
    --tensor-model-parallel-size 2 --sequence-parallel --pipeline-model-parallel-size 4 \\
    --expert-model-parallel-size 4 """
FB_OVERLAP = (
    "--expert-tensor-parallel-size 1 --moe-token-dispatcher-type alltoall --moe-fb-overlap --swap-optimizer "
    "--moe-zero-memory level0 --num-layers-per-virtual-pipeline-stage 4"
)
SEQUENTIAL = "--moe-token-dispatcher-type alltoall_seq --moe-tp-extend-ep --moe-alltoall-overlap-comm"


@pytest.fixture
def rewritten(tmp_path):
    """The new script's words, as bash passes them, and the notes."""

    def run(code, strategy, target="megatron", asked=(), **choices):
        (tmp_path / "old.sh").write_text(code)
        recipe = read_script(tmp_path / "old.sh").recipe
        training = Training(**training_of(recipe) | choices)
        problem = problem_of(recipe.model, training, target, strategy.layout.devices, "hopper")
        script = parse_script(code, str(tmp_path / "old.sh"), {})
        result = rewrite_script(script, {}, problem, strategy, asked)
        (tmp_path / "new.sh").write_text(result.code)
        return " ".join(run_bash("new.sh", tmp_path)[0]), " ".join(result.notes)

    return run


def plan(layers, count=0, **axes):
    layout = Layout(**{"dp": 8, "zero": 1, "etp": axes.get("tp", 1)} | axes)
    return Strategy(layout, (layers // layout.chunks,) * layout.chunks, (count,) * layout.pp)


def test_exports_read_back_as_the_same_model_training_and_plan(tmp_path):
    rng, path = random.Random(2), tmp_path / "launch.sh"
    for turn in range(120):
        model = find_model(MODELS[turn % len(MODELS)])
        problem, strategy = legal_plan(rng, model, "megatron")
        path.write_text(launch_recipe(problem, strategy, with_model=True).launcher.replace('"$@"', "t.py"))
        job, asked, layout = read_script(path), problem.job.training, strategy.layout
        back, read = job.strategy.layout, job.recipe
        assert not [note for note in job.notes if "Warning" in note or "as if" in note]
        assert read.model.stack == model.stack
        assert (read.precision, read.optimizer) == (asked.precision, asked.optimizer)
        assert (read.grad_dtype or "fp32", read.cuda_graphs[:4]) == (asked.grad_dtype, asked.cuda_graphs[:4])
        assert back._replace(offload="", zero=0) == layout._replace(offload="", zero=0)
        assert back.zero == layout.zero or layout.dp * layout.cp == 1
        assert back.offloaded_layers(model.layers) == layout.offloaded_layers(model.layers)
        assert back.offloaded_modules == layout.offloaded_modules
        assert job.strategy.layers_per_chunk == strategy.layers_per_chunk


def test_a_model_that_no_flags_can_build_is_refused():
    problem = problem_of(find_model("gemma3-4b"), Training(), "megatron", 8, "hopper")
    with pytest.raises(InputError, match="cannot build gemma3-4b"):
        launch_recipe(problem, plan(34), with_model=True)


def test_export_with_the_model_gives_a_whole_command(cli, tmp_path):
    job = ("--model", "nemotron-3-nano", "--device", "h100-sxm-80gb", "--seq-len", 8192, "--global-batch", 64)
    cli("search", *job, "--nodes", 4, "--tp", 1, "--cp", 1, "--pp", 2, "--ep", 8, "--micro-batch", 1)
    (tmp_path / "t.sh").write_text("torchrun t.py " + cli("export", "last", "--with-model").out)
    built, preset = read_script(tmp_path / "t.sh").recipe.model, find_model("nemotron-3-nano")
    assert count_parameters(built).total == pytest.approx(count_parameters(preset).total, rel=1e-4)


def test_the_published_fp8_script_fits(cli):
    found = cli("simulate", "--script", CASES / "fp8_70b.sh", "--device", "h100-sxm-80gb", "--json").json
    assert [found[key] for key in ("precision", "grad_dtype", "optimizer")] == [
        "fp8-current",
        "bf16",
        "adam-bf16",
    ]
    assert found["fits"] and found["launchable"]
    assert found["step_time_s"] == pytest.approx(19.7, rel=0.08)


def test_a_log_states_how_it_trained(tmp_path):
    stated = {
        "fp8": "hybrid",
        "fp8_recipe": "Fp8Recipe.blockwise",
        "use_precision_aware_optimizer": True,
        "exp_avg_dtype": "torch.uint8",
        "exp_avg_sq_dtype": "torch.uint8",
        "main_grads_dtype": "torch.bfloat16",
        "cuda_graph_impl": "transformer_engine",
        "cuda_graph_scope": "[<CudaGraphScope.attn: 2>, <CudaGraphScope.moe_router: 5>]",
        "recompute_granularity": "selective",
        "recompute_modules": "['moe_act', 'layernorm']",
        "num_experts": 8,
        "moe_token_dispatcher_type": "flex",
        "moe_flex_dispatcher_backend": "hybridep",
    }
    (tmp_path / "job.log").write_text(dump(**stated) + steps([1000] * 4))
    (run,), _ = read_log(tmp_path / "job.log")
    names = ("precision", "optimizer", "grad_dtype", "cuda_graphs", "recompute_modules", "dispatcher")
    found = " ".join(getattr(run.setup, name) for name in names)
    assert found == "fp8-block adam-8bit bf16 partial:attn+moe_router layernorm,moe_act hybridep"


def test_a_value_that_is_not_priced_is_named(tmp_path):
    more = "--optimizer lion --fine-grained-activation-offloading --offload-modules core_attn moe_act"
    (tmp_path / "t.sh").write_text(f"{(CASES / 'rewrite_plainmoe.sh').read_text().rstrip()} {more}")
    job = read_script(tmp_path / "t.sh")
    assert job.strategy.layout.offload == "activations:moe_act"
    assert "did not pass --offload-modules core_attn, --optimizer lion." in " ".join(job.notes)


def test_tuning_flags_go_with_a_note_and_the_way_of_training_stays(rewritten):
    words, notes = rewritten((CASES / "rewrite_precision.sh").read_text(), plan(80, tp=8, sp=True))
    assert "--defer-embedding" not in words and "warmup-flush" not in words
    assert (
        "Dropped --defer-embedding-wgrad-compute, --wgrad-deferral-limit: the plan has no pipeline." in notes
    )
    assert "--use-precision-aware-optimizer --exp-avg-dtype bf16 --exp-avg-sq-dtype bf16" in words


def test_a_rewrite_turns_on_the_kernels_that_were_priced(rewritten):
    words, _ = rewritten((CASES / "rewrite_plainmoe.sh").read_text(), plan(48, ep=8, dispatcher="deepep"))
    assert {"flex", "deepep", "--moe-grouped-gemm", "--moe-permute-fusion"} <= set(words.split())
    words, _ = rewritten((CASES / "rewrite_deepep.sh").read_text(), plan(48, dispatcher="alltoall"))
    assert "--moe-token-dispatcher-type alltoall" in words and "deepep" not in words


def test_the_scripts_precision_changes_only_if_the_search_was_told(rewritten):
    code, strategy = (CASES / "fp8_70b.sh").read_text(), plan(80, tp=8, sp=True)
    words, notes = rewritten(code, strategy, precision="bf16")
    assert "--fp8-format hybrid --fp8-recipe tensorwise --fp8-param-gather" in words
    assert "priced with --precision bf16, but the script's fp8-current is kept" in notes
    assert (
        "fp8"
        not in rewritten(code, strategy, asked={"precision"}, precision="bf16", fp8_param_gather=False)[0]
    )


def test_a_plan_that_the_scripts_optimizer_cannot_run_is_refused(rewritten):
    with pytest.raises(InputError, match="Muon runs neither under FSDP"):
        rewritten((CASES / "rewrite_muon.sh").read_text(), plan(32, zero=3), optimizer="adam")


def test_graphs_give_way_to_recompute(rewritten):
    code = (CASES / "rewrite_offload.sh").read_text()
    words, notes = rewritten(code, plan(48, 48, ep=8, dispatcher="alltoall"), cuda_graphs="none")
    assert "--cuda-graph" not in words and "Dropped the script's CUDA graphs" in notes


def test_all_to_all_cp_gives_way_where_the_heads_do_not_divide(rewritten):
    code = (CASES / "rewrite_a2acp.sh").read_text()
    assert "--cp-comm-type a2a" in rewritten(code, plan(28, cp=4))[0]
    assert "--cp-comm-type p2p" in rewritten(code, plan(28, cp=8))[0]


def test_mindspeeds_overlap_of_experts_is_read_and_goes_with_its_schedule(rewritten, tmp_path):
    strategy = Strategy(Layout(ep=8, pp=2, dp=8, zero=1, dispatcher="alltoall"), (16, 14), (0, 0))
    words, notes = rewritten(ASCEND_MOE + FB_OVERLAP, strategy, "mindspeed")
    was = read_script(tmp_path / "old.sh").strategy.layout
    assert (was.ep_overlap, was.offload) == (True, "optimizer")
    assert not {"--moe-fb-overlap", "--moe-zero-memory", "--swap-optimizer", "--noop-layers"} & set(
        words.split()
    )
    assert "--num-layer-list 16,14" in words and "Dropped --moe-fb-overlap" in notes


def test_mindspeeds_sequential_dispatcher_goes_where_etp_is_not_tp(rewritten):
    strategy = plan(30, tp=2, sp=True, ep=8, etp=1, dispatcher="alltoall")
    words, _ = rewritten(ASCEND_MOE + SEQUENTIAL, strategy, "mindspeed")
    assert "alltoall_seq" not in words and "extend-ep" not in words and "overlap-comm" not in words


@pytest.mark.parametrize(
    ("split", "vpp", "ep_overlap", "flags"),
    [
        ((2, 10, 9, 9), 1, False, None),
        ((3, 9, 9, 9), 1, False, "--num-layer-list 3,9,9,9"),
        ((8, 8, 8, 6), 2, True, "--noop-layers 30,31"),
        ((8, 7, 8, 7), 2, True, None),
    ],
)
def test_mindspeed_keeps_dense_layers_on_the_first_stage(tmp_path, split, vpp, ep_overlap, flags):
    (tmp_path / "t.sh").write_text(ASCEND_MOE)
    layout = Layout(ep=8, pp=4 // vpp, vpp=vpp, dp=8, ep_overlap=ep_overlap)
    strategy = Strategy(layout, split, (0,) * layout.pp)
    problem = problem_of(
        read_script(tmp_path / "t.sh").recipe.model, Training(), "mindspeed", layout.devices, ""
    )
    assert bool(check_strategy(problem, strategy)) == (flags is None)
    assert not flags or flags in shlex.join(launch_recipe(problem, strategy).flags)


def test_flags_in_a_sourced_file_change_in_a_copy(rewritten, tmp_path):
    shared = (
        (CASES / "shape.inc.sh").read_text().replace("--swiglu", "--swiglu --pipeline-model-parallel-size 4")
    )
    (tmp_path / "shape.inc.sh").write_text(shared)
    words, notes = rewritten((CASES / "sourced_shape.sh").read_text(), plan(8, pp=2))
    assert words.count("--pipeline-model-parallel-size") == 1 and "--pipeline-model-parallel-size 2" in words
    assert "its own copy" in notes
    assert (tmp_path / "shape.inc.sh").read_text() == shared


@pytest.mark.parametrize(
    ("name", "target", "axes", "why"),
    [
        ("mistral-7b", "megatron", {"tp": 4, "cp": 4}, "must divide the 8 KV heads"),
        ("gpt-oss-20b", "megatron", {"cp": 16}, "must divide the 8 KV heads"),
        ("deepseek-v3", "megatron@0.13", {"cp": 2}, "MTP beside cp needs Megatron core 0.14"),
        ("qwen3-30b-a3b", "megatron", {"dispatcher": "deepep"}, "needs ep or etp above 1"),
        ("qwen3-30b-a3b", "megatron@0.15", {"ep": 8, "dispatcher": "hybridep"}, "needs Megatron core 0.16"),
    ],
)
def test_rules_that_only_a_launch_or_an_older_core_would_show(name, target, axes, why):
    strategy = plan(find_model(name).layers, **axes)
    problem = problem_of(find_model(name), Training(), target, strategy.layout.devices, "hopper")
    assert why in " ".join(check_strategy(problem, strategy))


def test_fsdp_builds_on_the_meta_device_and_is_advised_against_beside_tp_before_blackwell():
    strategy, model = plan(126, tp=8, sp=True, dp=128, zero=3), find_model("llama3.1-405b")
    hopper, blackwell = (
        problem_of(model, Training(), "megatron", 1024, each) for each in ("hopper", "blackwell")
    )
    recipe = launch_recipe(hopper, strategy)
    assert "--init-model-with-meta-device" in recipe.flags
    assert (
        recipe.text.startswith("unset CUDA_DEVICE_MAX_CONNECTIONS\n") and "advises against" in recipe.notes[0]
    )
    assert launchable(blackwell.job.target).advice_against(blackwell, strategy.layout) is None


@pytest.mark.parametrize(
    ("target", "is_newer"),
    [
        ("megatron@0.21", False),
        ("megatron@0.22", True),
        ("mindspeed@26.1", False),
        ("mindspeed@27.0.0", True),
    ],
)
def test_a_version_newer_than_the_rules_gets_a_note(target, is_newer):
    recipe = launch_recipe(problem_of(find_model("llama3-8b"), Training(), target, 8, "hopper"), plan(32))
    assert any("is newer than the rules" in note for note in recipe.notes) == is_newer


def test_a_stored_estimate_is_exported_with_its_kernels(cli):
    job = ("--model", "llama3.2-1b", "--device", "h100-sxm-80gb", "--seq-len", 4096, "--tp", 1, "--cp", 1)
    cli("estimate", *job, "--fused-cross-entropy", "--cuda-graphs", "partial", "--name", "tuned")
    cli("search", "--profile", "tuned", "--nodes", 1, "--global-batch", 8, "--pp", 1)
    flags = cli("export", "last").out
    assert "--cross-entropy-fusion-impl te" in flags and "--cuda-graph-modules attn mlp" in flags


def test_a_pin_that_the_scripts_optimizer_rules_out_says_so(cli):
    job = ("--script", CASES / "rewrite_muon.sh", "--device", "h100-sxm-80gb", "--tp", 2, "--cp", 1)
    assert "Muon runs neither under FSDP" in cli("search", *job, "--zero", 3, code=2).err


def test_every_plan_for_a_mindspeed_script_with_experts_is_exported(cli, tmp_path):
    (script := tmp_path / "t.sh").write_text(ASCEND_MOE + FB_OVERLAP)
    pins = ("--tp", 2, "--cp", 1, "--pp", 4, "--ep", 8, "--micro-batch", 1, "--keep", 12, "--alternatives", 0)
    found = cli("search", "--script", script, "--device", "910b-64gb", *pins, "--json").json["candidates"]
    assert "dualpipev" in {candidate["schedule"] for candidate in found}
    for candidate in found:
        cli("export", f"last:{candidate['rank']}", "--script", script, "-o", tmp_path / "new.sh", "--force")
    again = cli("simulate", "--script", tmp_path / "new.sh", "--device", "910b-64gb", "--json").json
    assert again["launchable"] and again["step_time_s"] == pytest.approx(found[-1]["step_time_s"])


def test_a_hybrid_scripts_pattern_is_cut_into_the_plans_chunks(rewritten):
    strategy = Strategy(Layout(pp=2, dp=4, zero=1), (5, 3), (0, 0))
    words, _ = rewritten((CASES / "hybrid_pattern.sh").read_text(), strategy)
    assert "--hybrid-layer-pattern M-M-M|-*-" in words and "override" not in words
