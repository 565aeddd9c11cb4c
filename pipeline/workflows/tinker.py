"""Tinker's search and simulate modes, and its output folder, on top of our own workflows."""

import os
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from pipeline.ingest.text import read_json
from pipeline.report.terminal import short_id
from pipeline.report.tinker import results_csv, script_suffix
from pipeline.spec.errors import InputError
from pipeline.spec.result import Search
from pipeline.store.profiles import find_profile, load_curves
from pipeline.store.store import Store
from pipeline.workflows.export import Export, as_launcher, export_plan, into_script, save_export
from pipeline.workflows.files import drafted, write_files
from pipeline.workflows.ingest import IngestOptions, ingest_paths
from pipeline.workflows.plan import run_search
from pipeline.workflows.script import read_script
from pipeline.workflows.simulate import Simulation, run_simulate
from pipeline.workflows.tinker_options import TinkerOptions, file_name

SCRIPTS = 10


class TinkerSearch(NamedTuple):
    search: Search
    scripts: list[Export]
    notes: list[str]


def ingest_folder(store: Store, options: TinkerOptions) -> tuple[str, list[str]]:
    """The profile's id, and what ingesting it had to say."""
    folder = _folder(options)
    hints = IngestOptions(layers=options.num_layers)
    try:
        outcome = ingest_paths(store, [folder], hints)
    except InputError as error:
        raise InputError(
            str(error).replace("--layers N, or name the model with --model", "--num_layers N")
        ) from None
    profiles = [item.id for item in outcome.items if item.kind == "profile" and item.id]
    if len(profiles) != 1:
        raise InputError(
            f"{folder} holds {len(profiles)} profiles. Give --profiled_data_path the folder of one."
        )
    return profiles[0], outcome.notices


def _folder(options: TinkerOptions) -> Path:
    options.require("profiled_data_path")
    path = Path(str(options.profiled_data_path).replace("\\", "/"))
    # As in Tinker, a bare name is a folder among the saved profiles.
    return options.save_path / path if not path.exists() and (options.save_path / path).exists() else path


def simulate(store: Store, options: TinkerOptions, profile_id: str) -> Simulation:
    request = options.plan_request(
        profile_id,
        tp=options.simu_tp,
        sp=options.simu_sp,
        ep=options.simu_ep,
        pp=options.simu_pp,
        micro_batch=options.micro_batch_size,
        zero=int(options.dist_opt),
        layers_per_stage=options.split or None,
        recompute="full" if options.recompute else "none",
    )
    try:
        return run_simulate(store, request)
    except InputError as error:
        raise InputError(str(error).replace("--layers-per-stage", "--num_layer_list")) from None


def search(
    store: Store, options: TinkerOptions, profile_id: str, variables: Mapping[str, str]
) -> TinkerSearch:
    """Only over the axes that results.csv has columns for."""
    with store.read():
        info = find_profile(store, profile_id).info
        lengths = {point.seq_len for point in load_curves(store, profile_id).blocks}
    notes: list[str] = []
    script = options.pretrain_script_path_search or _profiled_script(options, info.layers, variables, notes)
    version = None if info.framework_version else options.framework_version
    request = options.plan_request(
        profile_id,
        script=script,
        variables=variables,
        seq_len=min(lengths) if len(lengths) == 1 else None,
        target=version and f"mindspeed@{version}",
        cp=1,
        vpp=1,
        zero=(0, 1),
        overlap=False,
        alternatives=0,
        keep="all",
    )
    found = run_search(store, request)
    exports = [
        export_plan(found.search_id, found.problem, best) for best in found.result.candidates[:SCRIPTS]
    ]
    scripts = [
        into_script(export, script, variables) if script else as_launcher(export) for export in exports
    ]
    notes += [*found.result.notes, *(note for export in scripts for note in export.notes)]
    return TinkerSearch(found, scripts, list(dict.fromkeys(notes)))


def _profiled_script(
    options: TinkerOptions, layers: int, variables: Mapping[str, str], notes: list[str]
) -> Path | None:
    """Tinker rewrites the script that was profiled, unless it is given another."""
    if options.mode == "all":
        return options.pretrain_script_path
    recorded = [
        read_json(path).get("pretrain_script_path") for path in _folder(options).glob("VERSION_*.json")
    ]
    for path in filter(None, [*recorded, options.pretrain_script_path]):
        with suppress(InputError, ValueError):
            if read_script(Path(str(path)), variables).layers == layers:
                notes.append(f"The scripts are rewritten from {path}, which was profiled.")
                return Path(str(path))
    notes.append(
        "The scripts hold only the plan. To have your own rewritten, give --pretrain_script_path_search."
    )
    return None


def write_folder(options: TinkerOptions, result: TinkerSearch, log: str, home: Path) -> Path:
    """The folder appears whole, or not at all."""
    problem = result.search.problem
    profile, job = problem.profile, problem.job
    model = file_name(profile.model if "tinker" in profile.library_versions else profile.name)
    name = (
        f"{model}-gbs{job.global_batch}-{options.memory_limit}-{job.nodes}nodes"
        f"{job.devices_per_node}npus-{datetime.now():%Y-%m-%d-%H-%M-%S}"
    )
    folder = options.output_dir / name
    if os.path.lexists(folder):
        folder = folder.with_name(f"{name}-{short_id(result.search.search_id)}")
    with drafted(folder, home) as draft:
        (draft / "configs").mkdir(parents=True)
        write_files(
            draft, {f"{name}.log": log, "results.csv": results_csv(result.search.result.candidates)}, home
        )
        for export in result.scripts:
            save_export(export, draft / "configs" / f"{model}-{script_suffix(job, export.candidate)}", home)
    return folder
