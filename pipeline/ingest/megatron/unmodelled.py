"""What a script or a dump asks for that a price does not follow. `flags.toml` classifies each flag."""

import tomllib
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from pipeline.ingest.megatron.arguments import Arguments, flag_of
from pipeline.spec.errors import OTHER_MODEL

_OFF = ("None", "False", "false", "0", "0.0", "[]", "-1", "")
_HARMLESS_FAMILIES = ("sglang_", "rollout_", "vllm_", "swanlab_", "mlflow_", "comet_")
"""Options of the tools that run beside the training, of which each release has others."""
_SPEC_PACKAGES = ("local", "megatron", "mindspeed_llm", "modellink", "slime_plugins")
_MOST_NAMED = 10


class Flags(NamedTuple):
    modelled: frozenset[str]
    unpriced: frozenset[str]
    other_model: Mapping[str, str]
    refused: Mapping[str, str]
    harmless: frozenset[str]
    off: Mapping[str, str]
    specs: frozenset[str]

    @property
    def known(self) -> set[str]:
        return {*self.modelled, *self.unpriced, *self.other_model, *self.refused, *self.harmless}


@cache
def flags() -> Flags:
    table = tomllib.loads(files(__package__).joinpath("flags.toml").read_text(encoding="utf-8"))
    return Flags(
        modelled=frozenset(table["modelled"].split()),
        unpriced=frozenset(table["unpriced"].split()),
        other_model=table["other_model"],
        refused=table["refused"],
        harmless=frozenset(" ".join(table["harmless"].values()).split()),
        off=table["off"],
        specs=frozenset(table["specs"]["known"].split()),
    )


def _switched_on(args: Arguments, names: Iterable[str]) -> list[str]:
    """A flag that a branch may or may not pass counts as passed."""
    off = flags().off
    return [
        name
        for name in names
        if name in args.unknown or args.values.get(name, "None") not in (*_OFF, off.get(name))
    ]


def refused_features(args: Arguments) -> dict[str, str]:
    """By flag, what makes the model one that cannot be priced."""
    return {name: flags().refused[name] for name in _switched_on(args, flags().refused)}


def model_warnings(args: Arguments, further: Iterable[str] = ()) -> tuple[str, ...]:
    """One warning if the model that is priced is not quite the one that trains. `further` are more causes."""
    causes = [f"{flag_of(n)} ({flags().other_model[n]})" for n in _switched_on(args, flags().other_model)]
    causes += further
    if "spec" in args.unknown or (args.words("spec") and spec_name(args) is None):
        module = "" if "spec" in args.unknown else args.words("spec")[0][:100]
        near = get_close_matches(module.rpartition(".")[2], flags().specs, n=1, cutoff=0.8)
        hint = f"; the nearest known is {near[0]}" if near else ""
        causes.append(f"{f'--spec {module}'.strip()} (an unknown spec, which may build any layer{hint})")
    return (f"{OTHER_MODEL}, without {', '.join(causes)}.",) if causes else ()


def spec_name(args: Arguments) -> str | None:
    """The last part of the module that --spec names, if that is a known one."""
    words = () if "spec" in args.unknown else args.words("spec")
    parts = words[0].split(".") if words else [""]
    return parts[-1] if parts[0] in _SPEC_PACKAGES and parts[-1] in flags().specs else None


def unpriced_flags(args: Arguments) -> list[str]:
    """Those that change time or memory in a way that the price does not follow."""
    return _switched_on(args, [name for name in (*args.values, *args.unknown) if name in flags().unpriced])


def unknown_flags_warning(names: Iterable[str]) -> str | None:
    """For a script's flags. A dump also holds values that no flag sets."""
    known = flags().known
    unknown = [n for n in dict.fromkeys(names) if n not in known and not n.startswith(_HARMLESS_FAMILIES)]
    if not unknown:
        return None
    named = []
    for name in unknown[:_MOST_NAMED]:
        near = get_close_matches(name[:100], known, n=1, cutoff=0.7)
        named.append(flag_of(name[:100]) + (f" (nearest known: {flag_of(near[0])})" if near else ""))
    more = f" and {len(unknown) - _MOST_NAMED} more" if len(unknown) > _MOST_NAMED else ""
    return f"Warning: unknown flags are left out of the price: {', '.join(named)}{more}."
