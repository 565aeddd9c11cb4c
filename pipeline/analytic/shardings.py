"""How a model's blocks can be sharded at all. What a framework accepts is the search's matter."""

from collections.abc import Sequence
from itertools import product

from pipeline.spec.checks import check_size, divisors
from pipeline.spec.errors import InputError
from pipeline.spec.kernels import Kernels
from pipeline.spec.mixer_rules import mixer_fault
from pipeline.spec.model import Model
from pipeline.spec.profile import Sharding

_CP_SIZES = (1, 2, 4, 8, 16, 32, 64)
_LEAST_CP_TOKENS = 2048
"""Below this many tokens a rank, the ring's traffic outweighs its attention; such a cp must be asked for."""


def _listed(numbers: Sequence[int]) -> str:
    return ", ".join(map(str, numbers))


def _tp_fault(model: Model, tp: int) -> str | None:
    if model.heads % tp:
        return f"tp {tp} does not divide the {model.heads} attention heads of {model.name}."
    if model.kv_heads % tp and tp % model.kv_heads:
        return f"tp {tp} is no divisor or multiple of the {model.kv_heads} KV heads of {model.name}."
    if fault := mixer_fault(model, tp):
        return f"{fault} of {model.name}."
    for width in (
        model.ffn_hidden * model.has_plain_mlp,
        model.experts.shared_ffn_hidden if model.experts else 0,
    ):
        if width % tp:
            return f"tp {tp} does not divide the MLP width of {model.name}, {width}."
    return None


def tp_sizes(model: Model) -> list[int]:
    """Every tp that the model's widths allow."""
    return [tp for tp in divisors(model.heads) if not _tp_fault(model, tp)]


def _expert_fault(model: Model, sharding: Sharding) -> str | None:
    experts, ep, etp = model.experts, sharding.ep, sharding.etp
    if experts is None:
        return f"ep {ep} needs experts, and {model.name} has none. Use ep 1." if ep > 1 else None
    if experts.count % ep:
        return (
            f"ep {ep} does not divide the {experts.count} experts of {model.name}. "
            f"Use one of {_listed(divisors(experts.count))}."
        )
    if experts.ffn_hidden % etp:
        return f"etp {etp} does not divide the experts' width, {experts.ffn_hidden}. Use a divisor of it."
    return None


def _sequence_fault(model: Model, sharding: Sharding, seq_len: int, kernels: Kernels) -> str | None:
    tp, sp, cp = sharding.tp, sharding.sp, sharding.cp
    if cp > 1 and kernels.attention != "flash":
        return f"cp {cp} needs flash attention. Use --attention flash, or cp 1."
    if cp > 1 and seq_len % (2 * cp):
        return f"cp {cp} needs a sequence length that {2 * cp} divides, and {seq_len} is not one."
    if cp > 1 and kernels.cp_type == "all_to_all" and model.heads % (tp * cp):
        return f"All-to-all cp needs tp x cp ({tp} x {cp}) to divide the {model.heads} attention heads."
    if fault := mixer_fault(model, tp, cp):
        return f"{fault} of {model.name}. Use a smaller cp."
    if sp and tp == 1:
        return "Sequence parallelism needs tp above 1. Raise tp, or use --no-sp."
    if sp and seq_len // cp % tp:
        return f"With sequence parallelism, tp {tp} must divide the {seq_len // cp} tokens of a rank."
    return None


def sharding_fault(
    model: Model, sharding: Sharding, seq_len: int, kernels: Kernels | None = None
) -> str | None:
    """Why the model cannot be sharded this way, and what would do; None if it can."""
    for axis in ("tp", "cp", "ep", "etp"):
        check_size(axis, getattr(sharding, axis))
    if fault := _tp_fault(model, sharding.tp):
        return f"{fault} Use one of {_listed(tp_sizes(model))}."
    return _expert_fault(model, sharding) or _sequence_fault(model, sharding, seq_len, kernels or Kernels())


def check_sharding(model: Model, sharding: Sharding, seq_len: int, kernels: Kernels | None = None) -> None:
    if fault := sharding_fault(model, sharding, seq_len, kernels):
        raise InputError(fault)


def default_shardings(
    model: Model,
    seq_len: int,
    devices_per_node: int,
    *,
    kernels: Kernels | None = None,
    devices: int | None = None,
    tp: Sequence[int] = (),
    sp: Sequence[bool] = (),
    cp: Sequence[int] = (),
    ep: Sequence[int] = (),
    etp: Sequence[int] = (),
) -> list[Sharding]:
    """The shardings worth estimating. An axis that is given replaces its default; a value of it that the
    model cannot take in any combination is an error. `devices` drops defaults that would not divide the job.
    """

    def sizes(given: Sequence[int], default: Sequence[int]) -> Sequence[int]:
        return list(dict.fromkeys(given)) or [size for size in default if not devices or devices % size == 0]

    check_size("--seq-len", seq_len)
    check_size("--devices-per-node", devices_per_node)
    experts = model.experts
    axes = (
        sizes(tp, divisors(devices_per_node)),
        sizes(cp, [size for size in _CP_SIZES if size == 1 or seq_len // size >= _LEAST_CP_TOKENS]),
        sizes(ep, divisors(experts.count) if experts else [1]),
    )
    faults: dict[Sharding, str | None] = {}
    for tp_size, cp_size, ep_size in product(*axes):
        # Megatron trains experts under tp only with sequence parallelism.
        sp_choices = sp or ([False] if tp_size == 1 else [True] if experts else [False, True])
        etp_sizes = (etp or sorted({1, tp_size})) if experts else [tp_size]
        for sp_choice, etp_size in product(sp_choices, etp_sizes):
            sharding = Sharding(tp_size, sp_choice, cp_size, ep_size, etp_size)
            faults[sharding] = sharding_fault(model, sharding, seq_len, kernels)
    shardings = [sharding for sharding, fault in faults.items() if not fault]
    asked = {"tp": tp, "cp": cp, "ep": ep, "etp": etp if experts else ()}
    for axis, values in asked.items():
        for value in values:
            if all(getattr(sharding, axis) != value for sharding in shardings):
                raise InputError(next(fault for key, fault in faults.items() if getattr(key, axis) == value))
    if not shardings:
        raise InputError(next(iter(faults.values())))
    return shardings
