"""profile.json of the native format: all that a profile says of itself."""

from dataclasses import asdict, fields
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict

from pipeline.ingest.document import Count, Text, validated
from pipeline.ingest.table import keyword
from pipeline.ingest.text import read_json
from pipeline.spec.errors import InputError
from pipeline.spec.limits import MAX_BLOCKS, check_limit
from pipeline.spec.model import Model
from pipeline.spec.model_dict import model_from_dict, model_to_dict
from pipeline.spec.profile import KERNELS_MODEL, LAYER_ROLES, LEADING_ROLES, Block, ProfileInfo, Role, Source
from pipeline.spec.units import DTYPE_ALIASES, DTYPE_BYTES

FORMAT = 1

_ANY_CASE = BeforeValidator(lambda value: keyword(value) if isinstance(value, str) else value)


class _Block(BaseModel):
    name: Text
    role: Annotated[Role, _ANY_CASE]
    count: Count
    frozen: bool = False


class _Document(BaseModel):
    """Unknown keys are ignored, so that a harness may record more."""

    model_config = ConfigDict(str_strip_whitespace=True)

    name: Text
    model: Text
    blocks: list[_Block]
    dtype: Annotated[str, _ANY_CASE]
    device: str | None
    source: Annotated[Source, _ANY_CASE] = "imported"
    attention: str | None = None
    precision: str | None = None
    device_memory_bytes: Count | None = None
    devices_per_node: Count | None = None
    cluster: str | None = None
    framework: str | None = None
    framework_version: str | None = None
    library_versions: dict[str, str] = {}
    measured_at: datetime | None = None
    command: str | None = None
    tags: dict[str, str | bool | int | float] = {}
    notes: list[str] = []
    shape: dict[str, Any] | None = None


def read_info(path: Path, of_kernels: bool = False) -> ProfileInfo:
    """A profile of kernels has no blocks, and needs no model or dtype."""
    values = read_json(path)
    if of_kernels:
        values = {"model": KERNELS_MODEL, "dtype": "bf16", **values, "blocks": []}
    _check_format(path, values.get("format"))
    if isinstance(values.get("blocks"), list):
        check_limit(str(path), len(values["blocks"]), MAX_BLOCKS, "blocks")
    stated = {key: value for key, value in values.items() if value is not None or key == "device"}
    document = validated(_Document, stated, path)
    blocks = tuple(Block(**block.model_dump()) for block in document.blocks)
    if not of_kernels:
        _check_blocks(path, blocks)
    converted: dict[str, Any] = {
        "blocks": blocks,
        "dtype": _dtype(path, document.dtype),
        "measured_at": _in_utc(document.measured_at) if document.measured_at else None,
        "tags": {key: str(value) for key, value in document.tags.items()},
        "notes": tuple(document.notes),
        "shape": _shape(path, document.shape) if document.shape else None,
    }
    plain: dict[str, Any] = {key: None if value == "" else value for key, value in document}
    info = ProfileInfo(**plain | converted)
    if info.shape and info.shape.layers != info.layers:
        raise InputError(f"{path}: shape has {info.shape.layers} layers, but blocks has {info.layers}.")
    return info


def info_to_json(info: ProfileInfo) -> dict[str, Any]:
    values = {field.name: getattr(info, field.name) for field in fields(info)} | {
        "blocks": [asdict(block) for block in info.blocks],
        "library_versions": dict(info.library_versions),
        "tags": dict(info.tags),
        "shape": model_to_dict(info.shape) if info.shape else None,
    }
    return {"format": FORMAT} | {key: value for key, value in values.items() if value or key == "device"}


def _check_format(path: Path, given: object) -> None:
    if given in (FORMAT, str(FORMAT)):
        return
    if isinstance(given, int) and given > FORMAT:
        raise InputError(f"{path} has format {given}, and this Stagewise reads format {FORMAT}. Upgrade it.")
    found = "is missing" if given is None else f"is {given!r}"
    raise InputError(f'{path}: key format {found}. Write "format": {FORMAT}.')


def _check_blocks(path: Path, blocks: tuple[Block, ...]) -> None:
    check_limit(str(path), sum(block.count for block in blocks), MAX_BLOCKS, "blocks")
    if not any(block.role in LAYER_ROLES for block in blocks):
        raise InputError(f"{path}: no block has the role layer or moe_layer, so there is nothing to split.")
    first: dict[str, Block] = {}
    for before, block in zip((blocks[0], *blocks), blocks, strict=False):
        if _part(block) < _part(before):
            raise InputError(
                f"{path}: block {block.name} ({block.role}) comes after {before.name} ({before.role}). "
                "List the blocks in the model's order: inputs, decoder layers, then outputs."
            )
        same = first.setdefault(block.name, block)
        if (same.role, same.frozen) != (block.role, block.frozen):
            raise InputError(f"{path}: two different blocks are named {block.name}. Rename one.")


def _part(block: Block) -> int:
    return 0 if block.role in LEADING_ROLES else 1 if block.role in LAYER_ROLES else 2


def _dtype(path: Path, given: str) -> str:
    name = given.removeprefix("torch_")
    name = DTYPE_ALIASES.get(name, name)
    if name not in DTYPE_BYTES:
        raise InputError(f"{path}: dtype {given!r} is not one of {', '.join(DTYPE_BYTES)}.")
    return name


def _in_utc(moment: datetime) -> str:
    return (moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)).isoformat()


def _shape(path: Path, values: dict[str, Any]) -> Model:
    try:
        return model_from_dict(values)
    except InputError as error:
        raise InputError(f"{path}, key shape: {error}") from None
