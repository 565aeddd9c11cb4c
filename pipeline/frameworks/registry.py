"""Every framework, and the one reader of their names."""

import re
from functools import cache

from pipeline.frameworks.base import Framework, Launchable
from pipeline.frameworks.deepspeed import DeepSpeed
from pipeline.frameworks.megatron import Megatron
from pipeline.frameworks.megatron_bridge import MegatronBridge
from pipeline.frameworks.mindspeed import MindSpeed
from pipeline.frameworks.priced_only import Composer, MegatronDeepSpeed, MegatronLegacy, Nanotron
from pipeline.frameworks.torchtitan import Automodel, Torchtitan
from pipeline.spec.errors import InputError
from pipeline.spec.target import Target

FRAMEWORKS: tuple[type[Framework], ...] = (
    MegatronDeepSpeed,
    MindSpeed,
    MegatronLegacy,
    Automodel,
    MegatronBridge,
    Megatron,
    Torchtitan,
    DeepSpeed,
    Composer,
    Nanotron,
)
"""Where a name would suit several, the first wins."""
TARGETS = {known.target_name: known for known in FRAMEWORKS if issubclass(known, Launchable)}


def framework_of(name: str | None, version: str | None = None) -> type[Framework]:
    """What prices a run of that name. No name means Megatron, and an unknown one the base class."""
    if not name:
        return Megatron
    plain = name.strip().lower()
    dated = f"{plain} {(version or '').lower()}".strip()
    old = (known for known in FRAMEWORKS if known.versions and re.fullmatch(known.versions, dated))
    named = (known for known in FRAMEWORKS if re.fullmatch(known.names, plain))
    related = (known for known in FRAMEWORKS if known.relatives and re.search(known.relatives, plain))
    return next(old, None) or next(named, None) or next(related, Framework)


def target_named(name: str) -> type[Launchable] | None:
    """None for a framework that no plan is exported for, such as a fork with flags of its own."""
    plain = name.strip().lower()
    return next((known for known in TARGETS.values() if re.fullmatch(known.names, plain)), None)


def parse_target(text: str) -> Target:
    """Read 'megatron', 'megatron@0.12' or 'mindspeed@2.0.0'. A bare name means the newest version."""
    name, *version = re.split(r"[@:=]+v?|-+v?(?=\d)", text.strip().lower(), maxsplit=1)
    usage = f"The targets are {', '.join(known.usage for _, known in sorted(TARGETS.items()))}."
    if (known := target_named(name)) is None:
        raise InputError(f"Unknown target {text!r}. {usage}")
    try:
        return Target(known.target_name, known.read_version(version[0] if version else None))
    except InputError as error:
        raise InputError(f"{error} {usage}") from None


@cache
def launchable(target: Target) -> Launchable:
    """The rules and the exporter of a target."""
    if target.framework not in TARGETS:
        raise InputError(f"The target {target} is from a later release. Upgrade Stagewise to use it.")
    return TARGETS[target.framework](target.version)
