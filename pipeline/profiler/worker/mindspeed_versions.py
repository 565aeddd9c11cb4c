"""Where each version of ModelLink and MindSpeed-LLM keeps the few names that the profiler needs."""

from __future__ import annotations

import importlib
from typing import Any, NamedTuple

from pipeline.profiler.worker.plan import SweepError


class EntryPoints(NamedTuple):
    """Each field lists modules, of which the first that has the name is used."""

    patches: tuple[str, ...]
    """Importing it patches Megatron, so it comes before all else."""
    initialize_megatron: tuple[str, ...]
    get_args: tuple[str, ...] = ("megatron.training",)
    Float16Module: tuple[str, ...] = ("megatron.legacy.model",)
    """Megatron core's takes (config, module), and the older ones (module, args)."""
    build_train_valid_test_data_iterators: tuple[str, ...] = ("megatron.training.training",)
    core_transformer_config_from_args: tuple[str, ...] = ("megatron.training.arguments",)
    model_provider: tuple[str, ...] = ("pretrain_gpt",)
    train_valid_test_datasets_provider: tuple[str, ...] = ("pretrain_gpt",)
    get_batch: tuple[str, ...] = ("pretrain_gpt",)
    """A colon goes on to a class inside the module."""


_MODELLINK = EntryPoints(("modellink",), ("modellink.initialize",))
# The package was renamed, and checkouts of these versions exist under both names.
_RENAMED = EntryPoints(
    ("mindspeed_llm.megatron_adaptor", "mindspeed_llm", "modellink"),
    ("mindspeed_llm.training.initialize", "modellink.training.initialize"),
)
_ON_CORE_12 = _RENAMED._replace(
    initialize_megatron=("megatron.training.initialize",), Float16Module=("megatron.core.transformer.module",)
)
ON_CORE_12 = ("2.2.0", "2.3.0", "26.0.0", "26.1.0")
PRETRAINING = {
    "1.0": EntryPoints(
        ("modellink",),
        ("megatron",),
        get_args=("megatron",),
        Float16Module=("megatron.model",),
        build_train_valid_test_data_iterators=("megatron.training",),
        core_transformer_config_from_args=("megatron.arguments",),
    ),
    "1.1": _MODELLINK,
    "1.2": _MODELLINK,
    "1.0.0": _RENAMED,
    "2.0.0": _RENAMED,
    "2.1.0": _RENAMED,
    **dict.fromkeys(ON_CORE_12, _ON_CORE_12),
}


def _tuning(version: str) -> EntryPoints:
    """The version's own row first, then that of 2.0.0, with the batch from the fine-tuning trainer."""
    row = EntryPoints(*(tuple(dict.fromkeys(own + old)) for own, old in zip(PRETRAINING[version], _RENAMED)))
    return row._replace(
        train_valid_test_datasets_provider=("mindspeed_llm.tasks.posttrain.utils",),
        get_batch=("mindspeed_llm.tasks.posttrain.sft.sft_trainer:SFTTrainer",),
    )


FULL_TUNING = {version: _tuning(version) for version in ("2.0.0", "2.1.0", *ON_CORE_12)}


def full_version(version: str) -> str:
    """26.1 stands for 26.1.0."""
    return f"{version}.0" if version not in PRETRAINING and f"{version}.0" in PRETRAINING else version


def entry_points_of(version: str, full_tune: bool) -> EntryPoints:
    table, purpose = (FULL_TUNING, " for full fine-tuning") if full_tune else (PRETRAINING, "")
    if version not in table:
        raise SweepError(f"Unknown MindSpeed version {version!r}{purpose}. Known: {', '.join(table)}.")
    return table[version]


def load_entry_point(row: EntryPoints, name: str) -> Any:
    for place in getattr(row, name):
        module_name, _, owner = place.partition(":")
        try:
            found: Any = importlib.import_module(module_name)
        except ModuleNotFoundError as error:
            # A module that is there but lacks torch_npu, say, must not pass for one that is not there.
            if f"{module_name}.".startswith(f"{error.name}."):
                continue
            raise
        found = getattr(found, owner, None) if owner else found
        if name == "patches" or hasattr(found, name):
            return getattr(found, name, found)
    raise SweepError(
        f"Found no {'' if name == 'patches' else name + ' in '}{' or '.join(getattr(row, name))}. Check that "
        "--framework-path (ML_PATH) names the checkout, and --framework-version (ML_VERSION) its version."
    )
