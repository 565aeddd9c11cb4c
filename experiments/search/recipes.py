"""The search's pick beside each published Megatron-Bridge recipe, both by our own price.

python experiments/search/recipes.py runs/modern.csv [PART OF A MODEL'S NAME]

NVIDIA tuned these recipes, so a pick that claims far more has usually found a hole in the cost model.
"""

import sys
from collections import defaultdict
from dataclasses import replace
from functools import cache
from pathlib import Path

from pipeline.accuracy.prediction import Basis, build_case, predict
from pipeline.ingest.runs_csv import read_runs
from pipeline.planning.cluster import Cluster
from pipeline.planning.estimate import Points
from pipeline.planning.options import PlanRequest
from pipeline.planning.problem import build_problem
from pipeline.search.search import search
from pipeline.workflows.catalog import find_device

MOST_CLAIMED = 0.15


@cache
def picks(recipe, cluster):
    """The fastest plan and the recommended one."""
    result = search(build_problem(recipe, cluster, Points()).problem, PlanRequest().space())
    return (result.candidates[0], result.recommended) if result.candidates else (None, None)


def main(path, only=""):
    runs = [run for run in read_runs(Path(path))[0] if run.source == "megatron-bridge" and only in run.model]
    claims, measured, has_experts = [], defaultdict(list), []
    for run in (run for run in runs if run.setup.task == "pretrain" and run.measured.step_time_s):
        case = build_case(run.setup, Basis(find_device(run.setup.device)))
        job, published = case.problem.job, predict(case).candidate
        cluster = Cluster(device=case.built.device, nodes=job.nodes, devices_per_node=job.devices_per_node)
        same_job = run.model, run.setup.device, job.devices, job.global_batch, job.training.precision
        measured[same_job].append((run.measured.step_time_s, len(claims)))
        has_experts.append(bool(run.setup.widths.experts))
        searched = picks.cache_info().misses
        fastest, pick = picks(replace(case.built.recipe, framework=None, framework_version=None), cluster)
        claims.append(
            [published.step_time_s / plan.step_time_s - 1 if plan else -1 for plan in (fastest, pick)]
        )
        if picks.cache_info().misses > searched or not 0 <= claims[-1][1] <= MOST_CLAIMED:
            where = f"{run.model} on {job.devices} x {run.setup.device}, {job.training.precision}"
            print(f"{claims[-1][1]:+6.1%} {where}, graphs {job.training.cuda_graphs}", flush=True)
            print(f"       recipe {published.strategy.describe()}{'' if published.fits else ' (no fit)'}")
            print(f"       pick   {pick and pick.strategy.describe()}")
    outdone = sum(s > (1 + MOST_CLAIMED) * min(rows)[0] for rows in measured.values() for s, _ in rows)
    print(f"{outdone} recipes were measured over 15% slower than another recipe for the same job")
    best = [claims[min(rows)[1]] for rows in measured.values()]
    dense, moe = ([c for c, is_moe in zip(claims, has_experts, strict=True) if is_moe == x] for x in (0, 1))
    groups = {"recipes": claims, "dense recipes": dense, "MoE recipes": moe, "jobs' best recipes": best}
    for which, chosen in filter(lambda group: group[1], groups.items()):
        for name, column in zip(("fastest", "recommended"), zip(*chosen, strict=True), strict=True):
            slower, far = (
                sum(claim < -1e-9 for claim in column),
                sum(claim > MOST_CLAIMED for claim in column),
            )
            print(f"{name}: of {len(column)} {which}, slower than {slower}, and over 15% faster than {far}")


if __name__ == "__main__":
    main(*sys.argv[1:])
