"""Small made-up profiles and searches. They need no cost model, so the store's tests stand alone."""

import random
from contextlib import closing

from pipeline.spec.curves import BlockPoint, Curves, LinkPoint
from pipeline.spec.problem import Job, Problem, Space
from pipeline.spec.profile import Block, BlockCost, BlockSample, LinkSample, Profile, ProfileInfo, Sharding
from pipeline.spec.result import Candidate, RejectedLayout, Search, SearchResult, Stage
from pipeline.spec.run import MeasuredRun, Measurement, RunSetup
from pipeline.spec.runtime import Runtime
from pipeline.spec.strategy import Layout, Strategy
from pipeline.store.labels import Labels
from pipeline.store.migrations import migrate_tables
from pipeline.store.profiles import save_profile
from pipeline.store.rows import column_types
from pipeline.store.runs import RunLink, save_runs
from pipeline.store.searches import new_search_id, save_search
from pipeline.store.store import connect

BLOCKS = (Block("embedding", "embedding", 1), Block("layer", "layer", 64), Block("head", "head", 1))


def make_profile(name="tiny", scale=1.0, micro_batches=(1, 2), **info):
    samples = [
        BlockSample(
            block.name,
            Sharding(tp, tp > 1, etp=tp),
            size,
            2048,
            BlockCost(
                scale * 1000 * size / tp / 3, scale * 2000 * size / tp, 2**20, 2**26 // tp, 2**24 * size
            ),
        )
        for block in BLOCKS
        for tp in (1, 2)
        for size in micro_batches
    ]
    samples.append(BlockSample("layer", Sharding(), 4096, 2048, None))
    links = tuple(LinkSample("send_recv", 2, 1, 2**power, 5 + 2**power / 1e5) for power in (10, 20, 30))
    defaults = {"model": "gpt", "blocks": BLOCKS, "dtype": "bf16", "source": "measured"}
    return Profile(ProfileInfo(name=name, **defaults | info), tuple(samples), links)


def curves_of(profile):
    return Curves(
        tuple(BlockPoint(*sample, 1, 0.0, 0.0, "measured") for sample in profile.samples),
        tuple(LinkPoint(*link[:5], 1, 0.0, "measured") for link in profile.links),
    )


def make_candidate(rank, step_time_s, pp, rng):
    layers = 64 // pp
    stages = tuple(
        Stage(stage, layers, 1, *(rng.random() for _ in range(6)), *(rng.randrange(2**33) for _ in range(6)))
        for stage in range(pp)
    )
    return Candidate(
        Strategy(Layout(tp=2, sp=True, etp=2, pp=pp, dp=4, zero=rank % 2), (layers,) * pp, (1,) * pp),
        step_time_s,
        pipeline_time_s=step_time_s * 0.9,
        bubble_s=step_time_s / 7,
        gradient_sync_s=step_time_s * 0.07,
        optimizer_s=step_time_s * 0.03,
        peak_memory_bytes=max(stage.memory_bytes for stage in stages),
        fits=True,
        tokens_per_device_s=64 * 2048 / 16 / step_time_s,
        mfu=None if rank % 2 else 0.4,
        label="measured",
        block_label="measured",
        link_label="measured",
        stages=stages,
        step_time_low_s=step_time_s * 0.9,
        step_time_high_s=step_time_s * 1.1,
        at_risk=False,
        rank=rank,
        pareto=rank == 1,
    )


def make_search(profile_id, profile, step_time_s=1.0, candidates=3, rejections=5, pp=2, **fields):
    rng = random.Random(candidates)
    result = SearchResult(
        tuple(make_candidate(n + 1, step_time_s * (1 + n / 10), pp, rng) for n in range(candidates)),
        tuple(
            RejectedLayout(
                Layout(pp=n % 64 + 1), *(("batch", "no") if n % 3 else ("memory", "too big", 2**36 + n))
            )
            for n in range(rejections)
        ),
        ("Links between nodes are assumed.",),
        0.01,
    )
    job = Job(nodes=2, devices_per_node=8, global_batch=64, seq_len=2048, memory_limit_bytes=2**36)
    defaults = {
        "search_id": new_search_id(),
        "created_at": "2026-03-01T12:00:00+00:00",
        "author": "tester",
        "profile_id": profile_id,
        "problem": Problem(profile.info, curves_of(profile), job, Runtime(compute_scale=1 / 3), 1e18),
        "space": Space(tp=(1, 2), sp=(True,), keep=None),
        "result": result,
        "cost_model_version": 1,
        "options": {"nodes": 2, "tp": "1,2"},
        "input_notes": ("Links between nodes are assumed.",),
    }
    return Search(**defaults | fields)


def add_profile(store, *arguments, labels=None, **info):
    profile = make_profile(*arguments, **info)
    return save_profile(store, profile, curves_of(profile), labels).profile_id, profile


def add_search(store, profile_id, profile, **fields):
    search = make_search(profile_id, profile, **fields)
    save_search(store, search)
    return search


def add_run(store, search=None, step_time_s=1.25, origin="runs.csv:2"):
    """A measured run; of the search's best candidate, if there is a search."""
    run = MeasuredRun(RunSetup(tp=2), Measurement(step_time_s=step_time_s), origin=origin)
    link = RunLink(search.search_id, 1) if search else RunLink()
    return save_runs(store, [run], Labels(), [link])[0][0]


def contents(store, schema="raw"):
    """Every row of every table (or, for `main`, of every view), in a fixed order."""
    with store.read() as connection:
        query = "SELECT table_name FROM information_schema.tables WHERE table_schema = ? ORDER BY ALL"
        names = [name for (name,) in connection.execute(query, [schema]).fetchall() if name != "migrations"]
        return {
            name: sorted(connection.execute(f"FROM {schema}.{name}").fetchall(), key=repr) for name in names
        }


def downgrade(store, version=1):
    """Give the store the tables and columns of an earlier format, with its rows, and no views."""
    old = store.home / "old.duckdb"
    with closing(connect(old)) as connection:
        migrate_tables(connection, up_to=version)
        tables = connection.execute("SELECT table_name FROM duckdb_tables() WHERE table_name <> 'migrations'")
        for (table,) in tables.fetchall():
            columns = ", ".join(f'"{name}"' for name in column_types(connection, f"raw.{table}"))
            connection.execute(f"ATTACH IF NOT EXISTS '{store.path}' AS new (READ_ONLY)")
            connection.execute(f"INSERT INTO raw.{table} SELECT {columns} FROM new.raw.{table}")
    old.replace(store.path)
