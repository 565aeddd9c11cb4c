"""Finds the candidate that a measured run carried out."""

from collections.abc import Mapping
from typing import Any

from pipeline.spec.result import Candidate, Search
from pipeline.spec.run import MeasuredRun, widths_of
from pipeline.spec.schedule import ONE_F_ONE_B, family_of, usual_vpp
from pipeline.spec.strategy import Strategy

_DEGREES = ("tp", "cp", "ep", "pp", "vpp")
_SHAPE = ("hidden", "ffn_hidden", "heads", "kv_heads", "experts", "top_k")
"""Not the vocabulary: a log gives it padded."""


def job_differences(run: MeasuredRun, search: Search) -> list[str]:
    """Where the run's job is not the search's, each as 'seq_len 4096, not 8192'. Unknowns agree."""
    setup, job, profile = run.setup, search.problem.job, search.problem.profile
    widths = widths_of(setup.shape) if setup.shape else setup.widths
    ran = {**setup._asdict(), **widths._asdict(), "cluster": run.cluster}
    planned: dict[str, Any] = {
        "devices": job.devices,
        "devices_per_node": job.devices_per_node,
        "global_batch": job.global_batch,
        "seq_len": job.seq_len,
        "layers": profile.layers,
        "dtype": profile.dtype,
        "device": profile.device,
        "cluster": search.cluster or profile.cluster,
    }
    if profile.shape:
        shape = widths_of(profile.shape)._asdict()
        planned |= {name: shape[name] or 0 for name in _SHAPE}
    if run.model and not widths.layers and _letters(run.model) != _letters(profile.model):
        # Without a shape, only the name tells the models apart.
        ran["model"], planned["model"] = run.model, profile.model
    return _differences(ran, planned)


def strategy_differences(run: MeasuredRun, strategy: Strategy, stated_only: bool = False) -> list[str]:
    """Likewise for the plan. A degree of parallelism that is not stated is 1, unless `stated_only`."""
    layout = strategy.layout
    ran = run.setup._asdict()
    if not stated_only:
        ran["vpp"] = ran["vpp"] or usual_vpp(ran["schedule"])
        ran |= {name: ran[name] or 1 for name in _DEGREES}
        ran["schedule"] = ran["schedule"] or ONE_F_ONE_B
    ran["schedule"] = ran["schedule"] and family_of(ran["schedule"])
    planned = layout._asdict() | {
        "recompute": strategy.recompute,
        "layers_per_stage": strategy.layers_per_chunk,
    }
    if len(ran["layers_per_stage"] or ()) == layout.pp:
        planned["layers_per_stage"] = strategy.layers_per_stage
    if (ran["recompute"] or "").isdecimal() and int(ran["recompute"]) >= max(strategy.layers_per_chunk):
        ran["recompute"] = "full"
    if layout.dp * layout.cp == 1:
        # With nothing to shard over, these make no difference.
        planned |= {"zero": None, "overlap": None}
    del planned["selective"]
    return _differences(ran, planned)


def matching_candidate(run: MeasuredRun, search: Search) -> Candidate | None:
    """The one candidate that agrees with all that the run states; None if there are none or several."""
    setup, profile = run.setup, search.problem.profile
    same_model = setup.shape or setup.widths.layers or (run.model or "").lower() == profile.model.lower()
    if not same_model or job_differences(run, search):
        return None
    agreeing = [one for one in search.result.candidates if not strategy_differences(run, one.strategy)]
    return agreeing[0] if len(agreeing) == 1 else None


def _differences(ran: Mapping[str, Any], planned: Mapping[str, Any]) -> list[str]:
    return [
        f"{name} {ran[name]}, not {value}"
        for name, value in planned.items()
        if value is not None and ran[name] is not None and str(ran[name]).lower() != str(value).lower()
    ]


def _letters(name: str) -> str:
    """'meta-llama/Llama-3-70B' as 'llama370b'."""
    return "".join(filter(str.isalnum, name.rpartition("/")[2].lower()))
