"""The job of a training log, as far as the options of `ingest` and a launch script give it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from pipeline.planning.options import PlanRequest
from pipeline.spec.errors import InputError
from pipeline.spec.recipe import training_of
from pipeline.spec.run import RunSetup, widths_of

_USUAL_DEVICES_PER_NODE = 8


@dataclass(frozen=True, kw_only=True)
class JobOptions:
    """The options that only a log uses. They mean what they mean to `simulate`."""

    script: Path | str | None = None
    variables: Mapping[str, str] = field(default_factory=dict)
    global_batch: int | None = None
    micro_batch: int | None = None
    tp: int | None = None
    sp: bool | None = None
    cp: int | None = None
    ep: int | None = None
    pp: int | None = None
    vpp: int | None = None
    dp: int | None = None
    zero: int | None = None
    recompute: str | None = None
    dtype: str | None = None
    precision: str | None = None

    def of_the_job(self) -> dict[str, Any]:
        stated = {each.name: getattr(self, each.name) for each in fields(JobOptions)}
        return {name: value for name, value in stated.items() if value is not None and value != {}}


def supplied_setup(
    options: JobOptions,
    seq_len: int | None,
    ranks: int | None,
    nodes: int | None,
    devices_per_node: int | None,
    notify: Callable[[str], None],
) -> RunSetup:
    """An option outranks the script. Without `devices_per_node`, a node is the script's, or has 8."""
    request = PlanRequest(**options.of_the_job())
    if request.stated_recompute in ("auto", "per-stage"):
        raise InputError(f"--recompute {options.recompute} is for planning. Give what the run used.")
    stated = request.axes() | training_of(request)
    stated |= {"seq_len": seq_len, "global_batch": options.global_batch, "recompute": options.recompute}
    setup = (
        RunSetup() if options.script is None else _of_script(Path(options.script), options.variables, notify)
    )
    per_node = devices_per_node or setup.devices_per_node or _USUAL_DEVICES_PER_NODE
    stated["devices"] = ranks or (nodes and nodes * per_node)
    stated = {name: value for name, value in stated.items() if value is not None and name in RunSetup._fields}
    if stated.keys() & {"pp", "vpp"}:
        setup = setup._replace(layers_per_stage=None)
    return setup._replace(**stated)


def _of_script(path: Path, variables: Mapping[str, str], notify: Callable[[str], None]) -> RunSetup:
    from pipeline.workflows.script import read_script

    job = read_script(path, variables)
    for note in job.notes:
        notify(note)
    recipe, stated = job.recipe, training_of(job.recipe)
    if job.strategy:
        stated |= job.strategy.layout._asdict() | {"dp": None, "recompute": job.strategy.recompute}
        stated["layers_per_stage"] = job.strategy.layers_per_chunk
    if recipe.model:
        stated |= {"shape": recipe.model, "widths": widths_of(recipe.model)}
    return RunSetup(
        devices=job.devices or (job.nodes and job.devices_per_node and job.nodes * job.devices_per_node),
        devices_per_node=job.devices_per_node,
        seq_len=recipe.seq_len,
        global_batch=recipe.global_batch,
        flash_attention=None if recipe.attention is None else recipe.attention == "flash",
    )._replace(**{name: value for name, value in stated.items() if name in RunSetup._fields})
