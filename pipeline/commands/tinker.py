"""`stagewise tinker`."""

import io
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pipeline.commands import options

if TYPE_CHECKING:
    from pipeline.store.store import Store
    from pipeline.workflows.tinker_options import TinkerOptions

Text = str | None
Number = int | None


def _flag(names: str, text: str) -> Any:
    return typer.Option(*names.split(), help=text)


def tinker(
    context: typer.Context,
    mode: Annotated[Text, _flag("--mode -m", "all (the default), profile, search or simulate.")] = None,
    config_path: Annotated[
        Path | None, _flag("--config_path -config", "Tinker's JSON file of flags.")
    ] = None,
    model_name: Annotated[Text, _flag("--model_name -name", "Profile: the model's name.")] = None,
    model_size: Annotated[Text, _flag("--model_size -size", "Profile: its size, as 7b.")] = None,
    pretrain_script_path: Annotated[Text, _flag("--pretrain_script_path -sh", "Profile: the script.")] = None,
    version: Annotated[Text, _flag("--version -v", "Profile: the MindSpeed-LLM version.")] = None,
    save_path: Annotated[Text, _flag("--save_path -p", "Profile: where to save (./profiled_data).")] = None,
    prof_tp: Annotated[Text, _flag("--prof_tp -tp", "Profile: the tp sizes, as 1,2,4.")] = None,
    prof_sp: Annotated[Text, _flag("--prof_sp -sp", "Profile: 0, 1 or 0,1.")] = None,
    max_mbs: Annotated[Number, _flag("--max_mbs", "Profile: the largest micro-batch.")] = None,
    task_id: Annotated[Text, _flag("--task_id -i", "Profile: a suffix for the folder.")] = None,
    max_npu: Annotated[Number, _flag("--max_npu", "Profile: the devices to use.")] = None,
    is_full_tune: Annotated[Text, _flag("--is_full_tune", "Profile: True for full fine-tuning.")] = None,
    profiled_data_path: Annotated[Text, _flag("--profiled_data_path -profiled", "A profile folder.")] = None,
    global_batch_size: Annotated[Number, _flag("--global_batch_size -gbs", "Sequences per step.")] = None,
    num_nodes: Annotated[Number, _flag("--num_nodes -nodes", "Number of nodes.")] = None,
    num_npus_per_node: Annotated[Number, _flag("--num_npus_per_node -n", "Default: 8.")] = None,
    num_layers: Annotated[Number, _flag("--num_layers", "If the profile does not record them.")] = None,
    memory_limit: Annotated[Number, _flag("--memory_limit -mem", "MiB a device. Default: 57000.")] = None,
    cpus: Annotated[Number, _flag("--cpus -cpus", "Ignored: the search needs only one.")] = None,
    output_dir: Annotated[Text, _flag("--output_dir -output", "Search: where to write (./results).")] = None,
    pretrain_script_path_search: Annotated[
        Text, _flag("--pretrain_script_path_search -shs", "Search: the script to rewrite.")
    ] = None,
    simu_tp: Annotated[Number, _flag("--simu_tp", "Simulate: tensor-parallel size.")] = None,
    simu_pp: Annotated[Number, _flag("--simu_pp", "Simulate: pipeline-parallel size.")] = None,
    simu_ep: Annotated[Number, _flag("--simu_ep", "Simulate: expert-parallel size.")] = None,
    simu_sp: Annotated[Number, _flag("--simu_sp", "Simulate: sequence parallelism, 0 or 1.")] = None,
    dist_opt: Annotated[
        Number, _flag("--dist_opt --zero", "Simulate: distributed optimizer, 0 or 1.")
    ] = None,
    micro_batch_size: Annotated[Number, _flag("--micro_batch_size -mbs", "Simulate: micro-batch.")] = None,
    num_layer_list: Annotated[Text, _flag("--num_layer_list", "Simulate: layers a stage, as 7,9.")] = None,
    recompute: Annotated[Number, _flag("--recompute", "Simulate: full recompute, 0 or 1.")] = None,
    detail: Annotated[bool, _flag("--detail -d", "Search: show the ten best stage by stage.")] = False,
    variables: options.SetVariables = None,
    track: options.Track = None,
    as_json: options.Json = False,
    home: options.Home = None,
) -> None:
    """Profile, search or simulate with Tinker's own flags and config file.

    Example: stagewise tinker --mode search --profiled_data_path profiled_data/llama-7b
    --global_batch_size 256 --num_nodes 4
    """
    from pipeline.report.terminal import notice
    from pipeline.store.store import Store
    from pipeline.workflows.tinker import ingest_folder
    from pipeline.workflows.tinker_options import TinkerOptions, tinker_options
    from pipeline.workflows.tracking import check_track

    check_track(track)
    flags = {name: context.params[name] for name in TinkerOptions.model_fields} | {"detail": detail or None}
    given, store = tinker_options(flags, config_path), Store(home)
    values = options.parse_pairs(variables, "--set")
    if given.mode != "profile":
        given.require("global_batch_size", "num_nodes")
    if given.mode in ("all", "profile"):
        profile_id = _profile(store, given, values, track, as_json)
    else:
        profile_id, notices = ingest_folder(store, given)
        for text in notices:
            notice(text)
    if given.mode == "simulate":
        _simulate(store, given, profile_id, as_json)
    elif given.mode != "profile":
        _search(store, given, profile_id, values, track, as_json)


def _profile(
    store: "Store", given: "TinkerOptions", values: dict[str, str], track: Text, as_json: bool
) -> str:
    from pipeline.report.profile import outcome_json, print_outcome, progress_printer
    from pipeline.report.terminal import print_json
    from pipeline.workflows.profile import run_profile
    from pipeline.workflows.tracking import track_profile

    outcome = run_profile(store, given.profile_request(values), progress_printer())
    if not as_json:
        print_outcome(outcome)
    elif given.mode == "profile":
        print_json(outcome_json(outcome))
    track_profile(store, outcome.profile_id, track)
    return outcome.profile_id


def _simulate(store: "Store", given: "TinkerOptions", profile_id: str, as_json: bool) -> None:
    from pipeline.report.plan import print_candidate
    from pipeline.report.plan_terms import explained_json
    from pipeline.report.terminal import print_json, print_notes
    from pipeline.workflows.tinker import simulate

    priced = simulate(store, given, profile_id)
    if as_json:
        print_json(explained_json(priced.problem, priced.candidate, priced.notes))
    else:
        print_candidate(priced.problem, priced.candidate)
    print_notes(priced.notes)


def _search(
    store: "Store",
    given: "TinkerOptions",
    profile_id: str,
    values: dict[str, str],
    track: Text,
    as_json: bool,
) -> None:
    from pipeline.report.plan import print_candidate, print_ranking
    from pipeline.report.plan_json import search_json
    from pipeline.report.terminal import notice, print_json, print_notes, say
    from pipeline.workflows.tinker import SCRIPTS, search, write_folder
    from pipeline.workflows.tracking import track_search

    result = search(store, given, profile_id, values)
    found = result.search
    with redirect_stdout(io.StringIO()) as printed:
        print_ranking(found, SCRIPTS, every_split=True)
        for candidate in found.result.candidates[:SCRIPTS] if given.detail else ():
            say()
            print_candidate(found.problem, candidate)
        say(f"Stored as search {found.search_id}.")
    folder = write_folder(given, result, "\n".join([printed.getvalue(), *result.notes, ""]), store.home)
    if as_json:
        print_json({**search_json(found), "folder": folder})
    else:
        print(printed.getvalue(), end="", flush=True)
    print_notes(result.notes)
    (notice if as_json else say)(f"Wrote {folder}")
    track_search(store, found.search_id, track)
    if not found.result.candidates:
        raise typer.Exit(1)
