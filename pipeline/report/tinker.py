"""Results in Tinker's columns, units and file names."""

import csv
import io
from collections.abc import Iterable

from pipeline.spec.problem import Job
from pipeline.spec.result import Candidate
from pipeline.spec.units import MIB

_COLUMNS = (
    "tp,sp,ep,mbs,dp,pp,recompute,dist_opt,num_layers_list,time_costs,mem_costs,time_cost,mem_cost,"
    "tokens_per_npu_per_sec,recompute_mode"
)
_LONGEST_SPLIT = 64
"""Characters of a file's name that the split may take."""


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:.3f}"


def _thousand_mib(size_bytes: int) -> str:
    return f"{size_bytes / MIB / 1000:.3f}"


def _listed(values: Iterable[object]) -> str:
    return f"[{','.join(map(str, values))}]"


def _recomputes(candidate: Candidate) -> int:
    return int(any(candidate.strategy.recompute_counts))


def results_csv(candidates: Iterable[Candidate]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(_COLUMNS.split(","))
    for candidate in candidates:
        strategy, layout = candidate.strategy, candidate.strategy.layout
        writer.writerow(
            [
                *(layout.tp, int(layout.sp), layout.ep, layout.micro_batch, layout.dp, layout.pp),
                *(_recomputes(candidate), layout.zero, _listed(strategy.layers_per_stage)),
                _listed(_ms(stage.time_s) for stage in candidate.stages),
                _listed(_thousand_mib(stage.memory_bytes) for stage in candidate.stages),
                *(_ms(candidate.step_time_s), _thousand_mib(candidate.peak_memory_bytes)),
                *(f"{candidate.tokens_per_device_s:.1f}", strategy.recompute),
            ]
        )
    return text.getvalue()


def script_suffix(job: Job, candidate: Candidate) -> str:
    layout = candidate.strategy.layout
    split = "_".join(map(str, candidate.strategy.layers_per_stage))[:_LONGEST_SPLIT]
    return (
        f"rank{candidate.rank}_seq{job.seq_len}_tp{layout.tp}_pp{layout.pp}_sp{int(layout.sp)}"
        f"_distopt{layout.zero}_mbs{layout.micro_batch}_gbs{job.global_batch}_L{split}_rc{_recomputes(candidate)}"
        f"_time{_ms(candidate.step_time_s)}_mem{candidate.peak_memory_bytes / MIB:.2f}.sh"
    )
