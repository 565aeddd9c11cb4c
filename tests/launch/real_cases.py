"""Seeded plans over every axis that our rules accept, as cases for Megatron's own parser."""

import random
from dataclasses import replace
from itertools import pairwise

from pipeline.frameworks.registry import parse_target
from pipeline.launch.recipe import launch_recipe
from pipeline.launch.rewrite import rewrite_script
from pipeline.launch.script import parse_script
from pipeline.planning.options import PlanRequest
from pipeline.search.legality import check_strategy
from pipeline.spec.curves import Curves
from pipeline.spec.errors import InputError
from pipeline.spec.problem import Job, Problem
from pipeline.spec.profile import ProfileInfo
from pipeline.spec.recipe import Training, training_of
from pipeline.spec.strategy import DISPATCHERS, RECOMPUTE_MODULES, Layout, Strategy
from pipeline.store.store import Store
from pipeline.workflows.catalog import find_model
from pipeline.workflows.export import export_candidate
from pipeline.workflows.plan import run_search
from pipeline.workflows.script import read_script
from tests.launch.plans import CASES

MODELS = (
    *("llama3-8b", "qwen2.5-7b", "mistral-7b", "mixtral-8x7b", "qwen3-30b-a3b", "deepseek-v3", "gpt-oss-20b"),
    *("qwen3.5-122b", "nemotron-3-nano", "glm-5"),
)
DATA = ["--mock-data", "--tokenizer-type", "NullTokenizer", "--train-iters", "10", "--lr", "1e-4"]
FSDP = "--use-megatron-fsdp --ckpt-format fsdp_dtensor --data-parallel-sharding-strategy optim_grads_params"
INTERLEAVED = "--pipeline-model-parallel-size 4 --num-layers-per-virtual-pipeline-stage 2"
ALL_TO_ALL = (
    "--moe-token-dispatcher-type alltoall --moe-grouped-gemm --moe-shared-expert-intermediate-size 768"
)
AWKWARD = (
    f"{ALL_TO_ALL} {INTERLEAVED} --overlap-moe-expert-parallel-comm --delay-wgrad-compute",
    f"{ALL_TO_ALL} --moe-shared-expert-overlap --recompute-activations --recompute-modules moe_act mlp",
    f"{ALL_TO_ALL} --moe-expert-capacity-factor 1 --moe-pad-expert-input-to-capacity --moe-layer-recompute",
    f"{ALL_TO_ALL} --fp8-format e4m3 --fp8-recipe blockwise --fp8-param-gather --moe-router-padding-for-fp8",
    f"{ALL_TO_ALL} --cuda-graph-impl transformer_engine --cuda-graph-scope attn --attention-dropout 0",
    "--moe-token-dispatcher-type flex --moe-flex-dispatcher-backend hybridep --moe-router-dtype fp64",
    f"{INTERLEAVED} --overlap-param-gather-with-optimizer-step --ckpt-format torch",
    f"{INTERLEAVED} --no-overlap-p2p-communication --microbatch-group-size-per-virtual-pipeline-stage 8",
    "--optimizer-cpu-offload --use-precision-aware-optimizer --optimizer-offload-fraction 0.5",
    "--use-precision-aware-optimizer --main-grads-dtype bf16 "
    "--check-weight-hash-across-dp-replicas-interval 9",
    "--deterministic-mode",
    "--cpu-offloading-num-layers 8 --num-distributed-optimizer-instances 2",
    "--context-parallel-size 4 --cp-comm-type a2a+p2p --hierarchical-context-parallel-sizes 2 2",
    "--tensor-model-parallel-size 2 --recompute-granularity full --recompute-method block "
    "--recompute-num-layers 2 --distribute-saved-activations",
    f"{FSDP} --init-model-with-meta-device --use-nccl-ub --fsdp-manual-registration --fsdp-double-buffer",
)
"""Each is added to rewrite_plainmoe.sh. Megatron takes them all, but not under every layout."""
PINS = ({"pp": 1}, {"zero": 3}, {"ep": 1}, {"cp": 8}, {"recompute": "full"})
CANNOT_LAUNCH = {("rewrite_muon.sh", "zero"), ("rewrite_local.sh", "cp")}


def problem_of(model, training, target, devices, generation, global_batch=1024):
    profile = ProfileInfo(model.name, model.name, model.blocks(), "bf16", "estimated", shape=model)
    job = Job(devices // 8, 8, global_batch, 8192, 2**40, parse_target(target))
    return Problem(profile, Curves((), ()), replace(job, training=training, generation=generation))


def random_training(rng):
    precision = rng.choice(["bf16"] * 5 + ["fp8-delayed", "fp8-current", "fp8-block", "mxfp8", "nvfp4"])
    fused = rng.random() < 0.3
    return Training(
        attention="flash",
        precision=precision,
        fp8_param_gather=precision != "bf16" and rng.random() < 0.7,
        grad_dtype=rng.choice(["fp32", "bf16"]),
        optimizer=rng.choice(["adam", "adam", "adam-bf16", "adam-8bit", "muon"]),
        cuda_graphs=rng.choice(["none", "none", "none", "partial", "partial:attn+moe", "full"]),
        cp_type=rng.choice(["ring", "all_to_all"]),
        fused_cross_entropy=fused,
        cross_entropy_fusion_impl=rng.choice(["te", "native"]) if fused else None,
    )


def random_strategy(rng, model, devices):
    tp, pp, layers = rng.choice([1, 1, 2, 4]), rng.choice([1, 1, 2, 4]), model.layers
    cp, vpp = rng.choice([1, 1, 2, 8]), rng.choice([1, 2, 3]) if pp > 1 else 1
    modules = sorted(rng.sample(RECOMPUTE_MODULES, rng.choice([0, 0, 0, 1, 2])))
    layout = Layout(
        tp=tp,
        sp=tp > 1 and rng.random() < 0.8,
        cp=cp,
        ep=rng.choice([1, 4, 8, 8]) if model.experts else 1,
        etp=rng.choice([1, tp]) if model.experts else tp,
        pp=pp,
        vpp=vpp,
        dp=max(devices // (tp * cp * pp), 1),
        zero=rng.choice([0, 1, 1, 1, 2, 3]),
        selective=bool(modules),
        recompute_modules="" if modules == ["core_attn"] else ",".join(modules),
        overlap=rng.random() < 0.6,
        ep_overlap=rng.random() < 0.3,
        dispatcher=rng.choice(DISPATCHERS) if model.experts else None,
        offload=rng.choice(["none"] * 4 + ["optimizer", "activations"]),
    )
    if layout.zero > 1 and layout.dp > 2 and rng.random() < 0.5:
        layout = layout._replace(dp_shard=layout.dp // 2)
    even = [layers * chunk // layout.chunks for chunk in range(1, layout.chunks)]
    cuts = rng.choice([even, sorted(rng.sample(range(1, layers), layout.chunks - 1))])
    split = tuple(end - start for start, end in pairwise([0, *cuts, layers]))
    return Strategy(layout, split, (0 if modules else rng.choice([0, 0, 2, max(split)]),) * pp)


def legal_plan(rng, model, target, training=None):
    while True:
        devices, generation = rng.choice([8, 64, 128]), rng.choice(["hopper", "hopper", "blackwell"])
        problem = problem_of(model, training or random_training(rng), target, devices, generation)
        strategy = random_strategy(rng, model, devices)
        if not check_strategy(problem, strategy):
            return problem, strategy


def case_of(name, problem, strategy, flags, environment):
    return {
        "name": f"{name}: {strategy.describe()}",
        "world_size": problem.job.devices,
        "arch": 10 if problem.job.generation == "blackwell" else 9,
        "flags": flags,
        "env": {name: value for name, value in environment.items() if value is not None},
        "chunks": list(strategy.layers_per_chunk),
    }


def exports(target, count):
    rng = random.Random(target)
    for turn in range(count):
        problem, strategy = legal_plan(rng, find_model(MODELS[turn % len(MODELS)]), target)
        recipe = launch_recipe(problem, strategy, with_model=True)
        yield case_of(problem.profile.name, problem, strategy, [*recipe.flags, *DATA], recipe.environment)


def script_case(name, code, problem, strategy):
    command = parse_script(code, name, {}).command
    environment = {name: value.string for name, value in command.environment.items()}
    return case_of(name, problem, strategy, [word.string for word in command.arguments], environment)


def awkward_scripts(folder):
    plain = (CASES / "rewrite_plainmoe.sh").read_text().rstrip()
    for number, flags in enumerate(AWKWARD):
        code = plain.replace("CONNECTIONS=1", "CONNECTIONS=8") if FSDP in flags else plain
        code = code.replace("export ", "export NCCL_ALGO=Ring ")
        (path := folder / f"awkward_{number}.sh").write_text(f"{code} {flags}\n")
        yield path


def rewrites(path, target, count):
    """The script as it is, and then rewritten for `count` plans."""
    rng, job, code = random.Random(path.name + target), read_script(path), path.read_text()
    model, training = job.recipe.model, Training(**training_of(job.recipe))
    own = problem_of(model, training, target, job.nodes * 8, "hopper")
    yield script_case(f"{path.name} as it is", code, own, job.strategy)
    for _ in range(count):
        problem, strategy = legal_plan(rng, model, target, training)
        new = rewrite_script(parse_script(code, path.name, {}), {}, problem, strategy).code
        yield script_case(path.name, new, problem, strategy)


def searched_rewrites(path, target, pins, home):
    """The best plan under each pin, by way of a real search and `export`."""
    store = Store(home)
    for pin in pins:
        narrow = {
            "tp": "1,4",
            "cp": 1,
            "pp": "1,4",
            "vpp": "1,2",
            "micro_batch": 1,
            "keep": 1,
            "alternatives": 0,
        }
        try:
            found = run_search(
                store, PlanRequest(script=path, device="h100-sxm-80gb", target=target, **narrow | pin)
            )
        except InputError:
            assert (path.name, *pin) in CANNOT_LAUNCH
            continue
        new = export_candidate(store, "last:1", path).text
        yield script_case(f"{path.name} {pin}", new, found.problem, found.result.candidates[0].strategy)
