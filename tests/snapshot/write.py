"""Prices the snapshot's cases. `python -m tests.snapshot.write` rewrites prices.txt; read its diff."""

import csv
import json
import shutil
import tempfile
from collections import Counter
from pathlib import Path

import pipeline
from pipeline.ingest.runs_csv import read_runs
from pipeline.planning.options import PlanRequest
from pipeline.report.plan_terms import step_terms
from pipeline.search.cost import price
from pipeline.spec.errors import InputError
from pipeline.spec.run import StoredRun
from pipeline.store.store import Store
from pipeline.workflows.accuracy import price_run
from pipeline.workflows.export import export_plan
from pipeline.workflows.plan import run_search
from pipeline.workflows.simulate import run_simulate
from tests.snapshot import cases

SNAPSHOT = Path(__file__).with_name("prices.txt")
_MEMORY = ("weight", "gradient", "optimizer", "activation", "recompute", "workspace")


def _pairs(values):
    return " ".join(f"{name}={value}" for name, value in values.items() if value not in (None, ""))


def _price(problem, candidate):
    terms = {"step": candidate.step_time_s, **step_terms(problem.job, candidate)}
    yield f"plan: {candidate.strategy.describe()}, {'fits' if candidate.fits else 'does not fit'}"
    yield "seconds: " + _pairs({name: f"{time_s:.5g}" for name, time_s in terms.items()})
    for stage in candidate.stages:
        sizes = {part: f"{getattr(stage, f'{part}_bytes') / 2**30:.5g}" for part in _MEMORY}
        yield f"stage {stage.stage} ({stage.layers} layers) GiB: {_pairs(sizes)}"


def _simulated(store, options):
    priced = run_simulate(store, PlanRequest(**options))
    yield from _price(priced.problem, priced.candidate)
    yield from (f"would not launch: {why}" for why in priced.refusals)
    if not priced.refusals:
        export = export_plan("", priced.problem, priced.candidate)
        yield f"flags: {' '.join(export.flags)}"
        yield f"environment: {json.dumps(dict(export.environment))}"


def _searched(store, options):
    result = run_search(store, PlanRequest(**options)).result
    for candidate in result.candidates[:3]:
        yield f"rank {candidate.rank}: {candidate.strategy.describe()}, step={candidate.step_time_s:.5g}"
    yield "rejected: " + _pairs(dict(sorted(Counter(each.reason for each in result.rejections).items())))


def _validated(store, row):
    path = store.home / "row.csv"
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([row.keys(), row.values()])
    problem, strategy = price_run(store, StoredRun("", read_runs(path)[0][0]))
    yield from _price(problem, price(problem, strategy))


def _store_with_a_measured_profile(folder):
    """The frozen estimate serves: marked as measured, it is priced as a measurement is."""
    copy = shutil.copytree(Path(__file__).parents[1] / "release/format1/profile", folder / "profile")
    document = json.loads((copy / "profile.json").read_text())
    document |= {"name": cases.PROFILE, "source": "measured", "framework": "megatron-core", "notes": []}
    (copy / "profile.json").write_text(json.dumps(document))
    pipeline.ingest_files(copy, home=folder / "home", track="none")
    return Store(folder / "home")


def snapshot_lines(folder):
    store = _store_with_a_measured_profile(folder)
    plans = (*cases.estimated_plans(), *cases.plans_with_options(), *cases.measured_plans())
    for command, run, options in (
        *(("simulate", _simulated, each) for each in plans),
        *(("search", _searched, each) for each in cases.searches()),
        *(("validate", _validated, each) for each in cases.rows()),
    ):
        yield f"{command} {_pairs(options)}"
        try:
            yield from [f"  {line}" for line in run(store, options)]
        except InputError as error:
            yield "  refused: " + " ".join(str(error).split())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        SNAPSHOT.write_text("".join(f"{line}\n" for line in snapshot_lines(Path(scratch))), encoding="utf-8")
    print(f"Wrote {SNAPSHOT}")
