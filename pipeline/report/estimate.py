"""The output of `estimate`."""

import shlex
from typing import Any

from pipeline.report.terminal import print_table, say
from pipeline.spec.model import distinct_blocks
from pipeline.spec.profile import BlockSample, Profile
from pipeline.spec.units import MIB


def _axes(profile: Profile) -> dict[str, list[int]]:
    points = [
        {"seq_len": sample.seq_len, "micro_batch": sample.micro_batch, **sample.sharding._asdict()}
        for sample in profile.samples
    ]
    return {axis: sorted({point[axis] for point in points}) for axis in points[0]}


def estimate_json(profile_id: str, status: str, profile: Profile) -> dict[str, Any]:
    info = profile.info
    return {
        "profile_id": profile_id,
        "status": status,
        **{key: getattr(info, key) for key in ("name", "source", "model", "device", "dtype", "attention")},
        **_axes(profile),
        "block_samples": len(profile.samples),
        "link_samples": len(profile.links),
        "notes": list(info.notes),
    }


def print_estimate(profile_id: str, outcome: str, profile: Profile) -> None:
    info = profile.info
    say(f"Estimated profile {info.name} ({profile_id}): {outcome}.")
    axes = (f"{axis} {','.join(map(str, values))}" for axis, values in _axes(profile).items() if axis != "sp")
    say(f"{len(profile.samples):,} block samples over {'; '.join(axes)}.")
    first: dict[str, BlockSample] = {}
    for sample in profile.samples:
        first.setdefault(sample.block, sample)
    # Blocks without experts are sampled only at ep 1.
    shown = max(first.values(), key=lambda sample: sample.sharding.ep)
    tp, sp, cp, ep = shown.sharding.tp, shown.sharding.sp, shown.sharding.cp, shown.sharding.ep
    say()
    say(
        f"Each block on one device, at tp {tp}{' with sp' * sp}, cp {cp}, ep {ep}, "
        f"for {shown.micro_batch} x {shown.seq_len:,} tokens:"
    )
    print_table(
        ("block", "count", "forward ms", "backward ms", "weights MiB", "activations MiB"),
        (
            (
                block.name,
                block.count,
                f"{cost.forward_us / 1e3:,.2f}",
                f"{cost.backward_us / 1e3:,.2f}",
                f"{cost.weight_bytes / MIB:,.1f}",
                f"{cost.activation_bytes / MIB:,.1f}",
            )
            for block in distinct_blocks(info.blocks)
            if (cost := first[block.name].cost)
        ),
    )
    say()
    length = f" --seq-len {shown.seq_len}" * (len(_axes(profile)["seq_len"]) > 1)
    say(f"Next: stagewise search --profile {shlex.quote(info.name)}{length} --nodes 8 --global-batch 512")
