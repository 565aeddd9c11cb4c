"""Our frozen values as flat rows and plain dicts, and back."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields
from typing import Any

from pipeline.spec.curves import BlockPoint
from pipeline.spec.model_dict import model_from_dict, model_to_dict
from pipeline.spec.problem import Job, Space
from pipeline.spec.profile import Block, BlockCost, BlockSample, ProfileInfo, Sharding
from pipeline.spec.recipe import Limit, Training
from pipeline.spec.target import Target

SAMPLE_COLUMNS = ("block", *Sharding._fields, "micro_batch", "seq_len", *BlockCost._fields)
POINT_COLUMNS = (*SAMPLE_COLUMNS, *BlockPoint._fields[len(BlockSample._fields) :])
INFO_COLUMNS = tuple(field.name for field in fields(ProfileInfo))

_SHARDING_END = 1 + len(Sharding._fields)
_COST = slice(_SHARDING_END + 2, len(SAMPLE_COLUMNS))
_NO_COST = (None,) * len(BlockCost._fields)


def flatten_sample(sample: BlockSample | BlockPoint) -> tuple[Any, ...]:
    block, sharding, micro_batch, seq_len, cost, *rest = sample
    return (block, *sharding, micro_batch, seq_len, *(cost or _NO_COST), *rest)


def nest_sample(row: Sequence[Any]) -> tuple[Any, ...]:
    """The fields of a BlockSample or a BlockPoint."""
    cost = None if row[_COST.start] is None else BlockCost._make(row[_COST])
    sharding = Sharding._make(row[1:_SHARDING_END])
    return (row[0], sharding, *row[_SHARDING_END : _COST.start], cost, *row[_COST.stop :])


def info_to_record(info: ProfileInfo) -> dict[str, Any]:
    return {name: getattr(info, name) for name in INFO_COLUMNS} | {
        "blocks": [asdict(block) for block in info.blocks],
        "shape": None if info.shape is None else model_to_dict(info.shape),
    }


def info_from_record(record: Mapping[str, Any]) -> ProfileInfo:
    values = {name: record[name] for name in INFO_COLUMNS if name in record}
    values["blocks"] = tuple(Block(**block) for block in record["blocks"])
    values["notes"] = tuple(record["notes"])
    values["shape"] = None if record["shape"] is None else model_from_dict(record["shape"])
    return ProfileInfo(**values)


def job_from_record(record: Mapping[str, Any]) -> Job:
    stated = _with_tuples(record.get("training", {}))
    limits = tuple(Limit(axis, tuple(allowed), cause) for axis, allowed, cause in stated.get("limits") or ())
    stated["limits"] = limits or None
    training = Training(**stated)
    return Job(**{**record, "target": Target(**record["target"]), "training": training})


def space_from_record(record: Mapping[str, Any]) -> Space:
    return Space(**_with_tuples(record))


def _with_tuples(record: Mapping[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in record.items()}
