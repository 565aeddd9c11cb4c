"""A small made-up profile, and ways to slow it or to add noise to it."""

import random
from dataclasses import replace

from pipeline.curves.derive import derive_curves
from pipeline.spec.problem import Job, Problem
from pipeline.spec.profile import Block, BlockCost, BlockSample, LinkSample, Profile, ProfileInfo, Sharding
from pipeline.spec.strategy import Layout, Strategy
from pipeline.spec.units import GIB, MIB
from pipeline.store.profiles import save_profile

FORWARD_US = {"embedding": 200, "layer": 1000, "head": 1500}
"""At tp 1 and micro-batch 1. The backward pass takes twice as long."""
JOB = Job(nodes=4, devices_per_node=2, global_batch=64, seq_len=2048, memory_limit_bytes=40 * GIB)
JOB_OPTIONS = ("--nodes", 4, "--devices-per-node", 2, "--global-batch", 64)


def make_profile(name="old", layers=12, micro_batches=(1, 2, 4), **info):
    blocks = (Block("embedding", "embedding", 1), Block("layer", "layer", layers), Block("head", "head", 1))
    samples = [
        BlockSample(
            block,
            Sharding(tp=tp, etp=tp),
            size,
            2048,
            BlockCost(
                us * size / tp**0.8, 2 * us * size / tp**0.8, 8 * MIB * size, 16 * MIB / tp, 64 * MIB * size
            ),
        )
        for block, us in FORWARD_US.items()
        for tp in (1, 2)
        for size in micro_batches
    ]
    links = [
        LinkSample(op, 2, nodes, 2**power, 10 + 2**power / bytes_per_us)
        for op in ("send_recv", "all_reduce", "all_gather", "reduce_scatter")
        for nodes, bytes_per_us in ((1, 2e5), (2, 2e4))
        for power in range(16, 34, 2)
    ]
    stated = {"model": "gpt", "dtype": "bf16", "source": "measured", "device_memory_bytes": 48 * GIB}
    return Profile(ProfileInfo(name=name, blocks=blocks, **stated | info), tuple(samples), tuple(links))


def labelled(profile, **info):
    return replace(profile, info=replace(profile.info, **info))


def slow_block(profile, block, field, factor, where=lambda sample: True):
    def slowed(sample):
        return sample._replace(cost=sample.cost._replace(**{field: getattr(sample.cost, field) * factor}))

    samples = (slowed(s) if s.block == block and s.cost and where(s) else s for s in profile.samples)
    return replace(profile, samples=tuple(samples))


def slow_link(profile, op, nodes, factor):
    links = (
        s._replace(time_us=s.time_us * factor) if (s.op, s.nodes) == (op, nodes) else s for s in profile.links
    )
    return replace(profile, links=tuple(links))


def noisy(profile, sigma, repeats, seed):
    rng = random.Random(seed)

    def jitter(value):
        return value * rng.lognormvariate(0, sigma)

    samples = [
        s._replace(
            cost=s.cost._replace(forward_us=jitter(s.cost.forward_us), backward_us=jitter(s.cost.backward_us))
        )
        for s in profile.samples * repeats
    ]
    links = [link._replace(time_us=jitter(link.time_us)) for link in profile.links * repeats]
    return replace(profile, samples=tuple(samples), links=tuple(links))


def problem_of(profile, job=JOB):
    return Problem(profile.info, derive_curves(profile), job)


def strategy_of(split, recompute=0, vpp=1, devices=JOB.devices, **axes):
    pp, tp = len(split) // vpp, axes.get("tp", 1)
    layout = Layout(pp=pp, vpp=vpp, dp=devices // (pp * tp), etp=tp, **axes)
    return Strategy(layout, tuple(split), (recompute,) * pp)


def store_profile(store, profile, **info):
    profile = labelled(profile, **info)
    return save_profile(store, profile, derive_curves(profile)).profile_id
