"""The example that `stagewise demo` works through."""

from dataclasses import replace

from pipeline.curves.derive import derive_curves
from pipeline.planning.options import PlanRequest
from pipeline.spec.profile import BlockSample, Profile
from pipeline.store.labels import Labels
from pipeline.store.profiles import save_profile
from pipeline.store.store import Store
from pipeline.workflows.resolve import resolve

OLD, NEW, SEARCH = "demo-old", "demo-new", "demo"
MODEL, DEVICE, SEQ_LEN, NODES, GLOBAL_BATCH = "llama3-70b", "h100-sxm-80gb", 8192, 8, 512
SLOWER_BACKWARD = 1.12


def store_profiles(store: Store) -> None:
    """An estimate of a real model, and a copy with a slowdown planted in it."""
    request = PlanRequest(model=MODEL, device=DEVICE, seq_len=SEQ_LEN, nodes=NODES, global_batch=GLOBAL_BATCH)
    estimate = resolve(store, request).estimate
    assert estimate is not None
    # The tag keeps these two apart from an estimate of the same job that the user makes later.
    old = replace(
        estimate[0], info=replace(estimate[0].info, framework="megatron", tags={"demo": "estimated"})
    )
    planted = (
        f"{NEW} is synthetic: {OLD} with its layers' backward pass made {SLOWER_BACKWARD - 1:.0%} slower."
    )
    info = replace(old.info, tags={"demo": "synthetic"}, notes=(*old.info.notes, planted))
    new = Profile(info, tuple(map(_slowed, old.samples)), old.links)
    labels = (
        Labels(name=OLD, cluster="old-cluster", framework_version="0.15.3"),
        Labels(name=NEW, cluster="new-cluster", framework_version="0.16.1"),
    )
    curves = [derive_curves(profile) for profile in (old, new)]
    with store.write():
        for stored in zip((old, new), curves, labels, strict=True):
            save_profile(store, *stored)


def _slowed(sample: BlockSample) -> BlockSample:
    if sample.block != "layer" or sample.cost is None:
        return sample
    return sample._replace(cost=sample.cost._replace(backward_us=sample.cost.backward_us * SLOWER_BACKWARD))


def search_request() -> PlanRequest:
    """Few candidates, so that logging them all takes seconds."""
    return PlanRequest(
        profile=OLD, nodes=NODES, global_batch=GLOBAL_BATCH, keep=25, alternatives=3, name=SEARCH
    )
