"""One worker process: a rank that measures the tasks of one round, in step with the others."""

from __future__ import annotations

import datetime
import gc
import importlib
import json
import os
import signal
import statistics
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any

import torch

from pipeline.profiler.worker.adapter import Adapter
from pipeline.profiler.worker.hardware import Hardware, is_out_of_memory
from pipeline.profiler.worker.journal import Journal
from pipeline.profiler.worker.kernels import time_kernel
from pipeline.profiler.worker.links import time_transfer
from pipeline.profiler.worker.memory import measure_sizes
from pipeline.profiler.worker.passes import Passes
from pipeline.profiler.worker.plan import KernelPoint, Plan, Point, SweepError, Task, Transfer, task_from_json
from pipeline.profiler.worker.registry import find_adapter
from pipeline.profiler.worker.timing import time_optimizer, time_passes
from pipeline.profiler.worker.trace import fake_tensors, join_fake_world, trace_sizes


def _die_with_supervisor() -> None:
    """The supervisor holds our standard input open, so its end, even by kill -9, reads as end of file."""

    def watch() -> None:
        while os.read(0, 1):
            pass
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def merge_ranks(results: list[dict[str, Any]]) -> dict[str, Any]:
    """Each repeat's mean time over the ranks, and the largest of each size."""
    timed = [result["times"] for result in results if result["times"]]
    columns = [column for column in (timed[0] if timed else ()) if all(column in times for times in timed)]
    return {
        **results[0],
        "times": {
            column: [round(statistics.mean(repeat), 3) for repeat in zip(*(one[column] for one in timed))]
            for column in columns
        },
        "sizes": {name: max(result["sizes"][name] for result in results) for name in results[0]["sizes"]},
    }


class Rank:
    def __init__(self, plan: Plan, order: dict[str, Any]) -> None:
        self.plan, self.order = plan, order
        self.tasks = [task_from_json(task) for task in order["tasks"]]
        self.rank, self.ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self.journal = Journal(Path(order["folder"]))
        self.phase = "start"
        self._setting: Any = None
        self._optimizer_us: dict[Any, list[float] | None] = {}

    def run(self) -> None:
        adapter = self._start()
        if self.rank == 0:
            self.journal.append_environment(self._environment(adapter))
        for index, task in enumerate(self.tasks):
            if not self.plan.trace:
                adapter.hardware.line_up()
            result = self._measure(adapter, task)
            self.store.set(f"result/{index}/{self.rank}", json.dumps(result))
            if self.rank == 0:
                results = [json.loads(self.store.get(f"result/{index}/{rank}")) for rank in range(self.ranks)]
                self.journal.append({"task": task, "status": "ok", **merge_ranks(results)})
                self.store.set(f"recorded/{index}", "yes")
            self.store.get(f"recorded/{index}")

    def _start(self) -> Adapter:
        dist, order, first = torch.distributed, self.order, self.tasks[0]
        hardware = Hardware(order["kind"], int(os.environ["LOCAL_RANK"]), order["per_node"], self.plan.dtype)
        # Links and kernels need no framework, so they can be measured where torch alone is installed.
        kind = find_adapter(self.plan.framework) if isinstance(first, Point) else Adapter
        adapter = kind(self.plan, hardware)
        # Longer than the supervisor's patience, so that it is the one to name a hang.
        patience = datetime.timedelta(seconds=2 * self.plan.timeout_s + 600)
        if "port" in order:
            self.store = dist.TCPStore(order["host"], order["port"], self.ranks, self.rank == 0, patience)
        else:
            self.store = dist.FileStore(order["store_file"], -1)
            self.store.set_timeout(patience)
        if self.plan.trace:
            join_fake_world(order["pretended_ranks"])
        else:
            dist.init_process_group(
                hardware.backend, store=self.store, rank=self.rank, world_size=self.ranks, timeout=patience
            )
        torch.manual_seed(0)
        if isinstance(first, Point):
            adapter.start(first)
            # torch loads this at first use, which would count against a point's timeout and memory limit.
            importlib.import_module("torch._dynamo")
        gc.freeze()  # Collections between points then skip the libraries' objects.
        gc.set_threshold(700)  # Python's usual, so that garbage is held as briefly as in training.
        return adapter

    def _environment(self, adapter: Adapter) -> dict[str, Any]:
        hardware, described = adapter.hardware, adapter.describe()
        return {
            "framework": self.plan.framework,
            "dtype": hardware.dtype_name,
            "device": hardware.name,
            "device_memory_bytes": hardware.memory_bytes,
            "devices_per_node": hardware.ranks_per_node,
            "measured_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
            "notes": [],
            **described,
            "library_versions": {**hardware.versions(), **described.get("library_versions", {})},
            "tags": {**hardware.tags(), **described.get("tags", {})},
        }

    def _measure(self, adapter: Adapter, task: Task) -> dict[str, Any]:
        self.phase = "run"
        if isinstance(task, Transfer):
            return {"times": time_transfer(task, self.plan, adapter.hardware), "sizes": {}}
        if isinstance(task, KernelPoint):
            adapter.hardware.limit_memory(self.plan.memory_limit_bytes)
            return time_kernel(task, self.plan, adapter.hardware)
        self.phase = "build"
        if task.setting != self._setting:
            adapter.enter(task)
            self._setting = task.setting
        gc.collect()
        if self.plan.trace:
            with fake_tensors():
                return {"times": {}, "sizes": trace_sizes(self._warmed_up(adapter, task, 0))}
        adapter.hardware.limit_memory(self.plan.memory_limit_bytes)
        passes = self._warmed_up(adapter, task, self.plan.warmup)
        times = time_passes(passes, self.plan.repeats)
        sizes = measure_sizes(passes)
        key = task.block, task.setting
        if key not in self._optimizer_us and not passes.frozen:
            self._optimizer_us[key] = time_optimizer(adapter, passes.workload.module)
        optimizer_us = self._optimizer_us.get(key)
        return {"times": {**times, "optimizer_us": optimizer_us} if optimizer_us else times, "sizes": sizes}

    def _warmed_up(self, adapter: Adapter, point: Point, count: int) -> Passes:
        shape = self.plan.shapes[point.block]
        passes = Passes(adapter, adapter.build(shape, point), shape.frozen)
        self.phase = "run"
        for _ in range(count):
            passes.backward(passes.forward(lambda name: None), lambda name: None)
        return passes


def run_rank(plan: Plan, order_path: Path) -> None:
    """Never returns. After a failure the ranks may be out of step, so the supervisor starts new ones."""
    _die_with_supervisor()
    rank = Rank(plan, json.loads(order_path.read_text(encoding="utf-8")))
    code = 0
    try:
        rank.run()
    except BaseException as error:
        code = 1
        ours = isinstance(error, SweepError)
        report = {
            "status": "oom" if is_out_of_memory(error) else "failed",
            "phase": rank.phase,
            "detail": " ".join(f"{error if ours else f'{type(error).__name__}: {error}'}".split())[:400],
            "fatal": rank.phase == "start" and (ours or isinstance(error, ImportError)),
            "time": time.time(),
        }
        order_path.with_name(f"failure-{rank.rank}.json").write_text(json.dumps(report), encoding="utf-8")
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        if code == 0:
            signal.pause()  # Another rank may still need the store that this one serves.
        # Not a normal exit: that would wait for collectives which the other ranks will never join.
        os._exit(code)
