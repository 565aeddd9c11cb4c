"""Warnings for a script that describes another job than the planned one. Rewriting leaves these alone."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from pipeline.frameworks.mindspeed import MindSpeed
from pipeline.frameworks.registry import launchable
from pipeline.ingest.megatron.arguments import Arguments, flag_of
from pipeline.ingest.megatron.model import read_model
from pipeline.ingest.megatron.training import read_dtype
from pipeline.launch.dialects import effective_arguments, is_mindspeed
from pipeline.launch.script import Script
from pipeline.search.legality import check_strategy
from pipeline.spec.errors import InputError
from pipeline.spec.problem import Problem
from pipeline.spec.strategy import Layout, Strategy


def mismatches(script: Script, problem: Problem, strategy: Strategy) -> list[str]:
    args, target = effective_arguments(script), problem.job.target
    found = [*_other_model(args, problem, strategy), *_rests_on_the_old_plan(script, args, strategy.layout)]
    if is_mindspeed(script) and not isinstance(launchable(target), MindSpeed):
        found.append(f"the flags are for {target}, but the script looks like MindSpeed's; see --target")
    keeps_overlap = args.has("overlap_grad_reduce") and strategy.layout.schedule != "dualpipev"
    if keeps_overlap and not strategy.layout.overlap and strategy.layout.zero < 2:
        found.append("the plan was priced without overlap, but the script's overlap switches are kept")
    if args.has("deepspeed"):
        found.append("DeepSpeed is no target: its config file, ZeRO stage and partitioning are not changed")
    if "\r\n" in script.code:
        found.append("the script's Windows line ends are kept, but bash cannot run it with them")
    return [f"Warning: {text}." for text in found]


def _other_model(args: Arguments, problem: Problem, strategy: Strategy) -> Iterator[str]:
    profile = problem.profile
    planned = {"seq_length": problem.job.seq_len, "hidden_size": profile.shape and profile.shape.hidden}
    for name, number in planned.items():
        if number and (own := args.values.get(name, "")).isdigit() and own != str(number):
            yield f"the plan is for {flag_of(name)} {number}, but the script has {own[:20]}"
    with suppress(InputError):
        if read_dtype(args) != profile.dtype:
            yield f"the plan is for {profile.dtype}, but the script trains in {read_dtype(args)}"
    with suppress(InputError):
        # A profile without widths could not be held to the rules on heads and experts.
        shaped = replace(problem, profile=replace(profile, shape=read_model(args, profile.model, vocab=1)))
        for refusal in check_strategy(shaped, strategy):
            yield f"with the script's model, {refusal}; search with --script to avoid such plans"


def _rests_on_the_old_plan(script: Script, args: Arguments, layout: Layout) -> Iterator[str]:
    unit = layout.micro_batch * layout.dp
    for option in script.command.named("rampup_batch_size")[-1:]:
        steps = [value.string for value in option.values[:2]]
        if any(step.isdecimal() and int(step[:18]) % unit for step in steps):
            yield f"micro-batch x dp is now {unit}, which must divide each batch of --rampup-batch-size"
    sizes = {"tensor_model_parallel_size": layout.tp, "pipeline_model_parallel_size": layout.pp}
    resharded = any(args.values.get(name, "1") != str(size) for name, size in sizes.items())
    if resharded and args.has("load") and args.values.get("ckpt_format") != "torch_dist":
        yield "tp or pp changes, so a checkpoint for --load must be converted unless it is a distributed one"
