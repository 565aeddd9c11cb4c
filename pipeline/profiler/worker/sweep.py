"""Runs a plan in rounds of worker processes, so that a crash or a hang costs one point."""

from __future__ import annotations

import contextlib
import itertools
import signal
import threading
import time
from pathlib import Path
from typing import Any, Callable, Hashable, Iterator

from pipeline.profiler.worker.adapter import Adapter
from pipeline.profiler.worker.folder import write_profile_folder
from pipeline.profiler.worker.journal import Journal
from pipeline.profiler.worker.kernels import plan_kernels
from pipeline.profiler.worker.links import plan_transfers
from pipeline.profiler.worker.plan import KernelPoint, Plan, Point, SweepError, Task, least_common_multiple
from pipeline.profiler.worker.progress import Forecast, Progress
from pipeline.profiler.worker.registry import find_adapter
from pipeline.profiler.worker.team import Team, Workers, free_port, running_workers

_POLL_S = 0.1
_START_S = 120
"""On top of the timeout, for loading the framework."""
_GRACE_S = 0.5
"""A rank's death makes its peers fail too. Wait for all the reports, so as to name the cause."""


def _lacking(adapter: type[Adapter], plan: Plan, point: Point) -> str | None:
    """An adapter that does not know of a feature would measure another model in silence."""
    if plan.shapes[point.block].parts and not adapter.builds_mixed_layers:
        return f"the {plan.framework} adapter does not build this kind of layer; --framework torch does"
    if plan.precision and plan.precision not in adapter.precisions:
        return f"the {plan.framework} adapter does not run in {plan.precision}; --framework megatron does"
    return None


def refusals(plan: Plan, team: Team) -> dict[Point, str]:
    """The plan's points that this team cannot measure, and why."""
    adapter = find_adapter(plan.framework)
    reasons = {
        point: f"it needs {point.ranks} devices, and the sweep has {team.ranks}"
        if point.ranks > team.ranks and not plan.trace
        else _lacking(adapter, plan, point) or adapter.refusal(plan, point, team.kind)
        for point in plan.points()
    }
    return {point: reason for point, reason in reasons.items() if reason}


def _share_failures(team: Team, number: int, workers: Workers) -> None:
    for rank, failure in workers.failures().items():
        team.post(f"failure/{number}/{rank}", failure)
        team.post(f"failure/{number}", True)


@contextlib.contextmanager
def _termination_as_interrupt() -> Iterator[None]:
    """torchrun and Slurm end a job with SIGTERM; clean up after it as after Ctrl-C."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def follow_sweep(team: Team, program: Path, folder: Path) -> None:
    """What every supervisor does but rank 0's."""
    with _termination_as_interrupt():
        for number in itertools.count():
            while not team.has(f"order/{number}") and not team.has("end"):
                time.sleep(_POLL_S)
            if team.has("end"):
                break
            with running_workers(team, team.read(f"order/{number}"), program, folder) as workers:
                while not team.has(f"over/{number}") and not team.has("end"):
                    _share_failures(team, number, workers)
                    time.sleep(_POLL_S)
        team.store.add("gone", 1)


class Sweep:
    """Rank 0's supervisor. It decides what runs next, and records what the workers could not."""

    def __init__(
        self, plan: Plan, team: Team, program: Path, folder: Path, on_progress: Callable[[Progress], None]
    ) -> None:
        self.plan, self.team, self.program, self.folder = plan, team, program, folder
        self.on_progress = on_progress
        self.journal = Journal(folder)
        self.adapter = find_adapter(plan.framework)
        refused = refusals(plan, team)
        self.tasks: list[Task] = [point for point in plan.points() if point not in refused]
        for block in plan.settings:
            own = [point for point in plan.points() if point.block == block]
            if all(point in refused for point in own):
                raise SweepError(f"The block {block} cannot be measured: {refused[own[0]]}.")
        if plan.kernels:
            self.tasks += plan_kernels(team.kind, plan.dtype)
        if plan.links:
            transfers = plan_transfers(team.ranks, team.per_node, team.kind, plan.memory_limit_bytes)
            # A device's own rates are those of the collectives inside its node.
            self.tasks += [
                one for one in transfers if not plan.kernels or (one.nodes == 1 and one.op != "send_recv")
            ]
        if not self.tasks:
            raise SweepError("There is nothing to measure: links need at least two devices.")
        self.resumed = 0
        self._failed_starts = 0

    def run(self, source: str | None = None) -> None:
        """`source` is the program's text, if that is still to be written. It waits for the folder's lock."""
        with self.journal.opened(self.plan.digest), _termination_as_interrupt():
            if source is not None:
                self.program.write_text(source, encoding="utf-8")
            # A crash may have been chance, so it is tried again; running out of memory was not.
            kept = {task: one for task, one in self.journal.results.items() if one["status"] != "failed"}
            self.journal.results = kept
            self._prune()
            self.resumed = len(self.tasks) - len(self._pending(self.tasks))
            self._forecast = Forecast(self._pending(self.tasks))
            try:
                for number in itertools.count():
                    if not self._pending(self.tasks):
                        break
                    self._run_round(number)
                self.on_progress(Progress(len(self.tasks), len(self.tasks), None, "finished"))
            finally:
                self.journal.drop_torn_line()
                if self.journal.environments and not self.plan.trace:
                    write_profile_folder(self.plan, self.journal)

    def _pending(self, tasks: list[Task]) -> list[Task]:
        return [task for task in tasks if task not in self.journal.results]

    def _processes(self, task: Task) -> tuple[int, Hashable]:
        """How many ranks run a task, and which tasks they share. Copies fill a node, as in training."""
        if isinstance(task, KernelPoint):
            return 1, "kernels"
        if not isinstance(task, Point):
            return self.team.ranks, ("links", self.team.kind != "cpu" and (task.ranks, task.nodes))
        ranks = 1 if self.plan.trace else max(1, self.team.per_node // task.ranks) * task.ranks
        return ranks, self.adapter.process_key(task, self.team.kind)

    def _order(self, tasks: list[Task]) -> dict[str, Any]:
        team = self.team
        order = {
            "tasks": tasks,
            "ranks": self._processes(tasks[0])[0],
            "kind": team.kind,
            "per_node": team.per_node,
        }
        if team.host:
            order.update(host=team.host, port=free_port())
        if self.plan.trace:
            ranks = 1
            for task in tasks:
                ranks = least_common_multiple(ranks, task.ranks if isinstance(task, Point) else 1)
            order["pretended_ranks"] = ranks
        return order

    def _run_round(self, number: int) -> None:
        pending = self._pending(self.tasks)
        tasks = [task for task in pending if self._processes(task) == self._processes(pending[0])]
        order, starts = self._order(tasks), len(self.journal.environments)
        self.team.post(f"order/{number}", order)
        with running_workers(self.team, order, self.program, self.folder) as workers:
            failure = self._watch(number, tasks, workers)
            self.team.post(f"over/{number}", True)
        self.journal.drop_torn_line()
        started = len(self.journal.environments) > starts
        self._failed_starts = 0 if started else self._failed_starts + 1
        if failure and self._pending(tasks):
            self._give_up(self._pending(tasks), failure, started)

    def _watch(self, number: int, tasks: list[Task], workers: Workers) -> dict[str, Any] | None:
        seen, deadline_s, starts = None, 0.0, len(self.journal.environments)
        while True:
            self.journal.refresh()
            pending = self._pending(tasks)
            if not pending:
                return None
            if seen != (len(pending), len(self.journal.environments)):
                seen = len(pending), len(self.journal.environments)
                starting = len(self.journal.environments) == starts
                deadline_s = time.monotonic() + self.plan.timeout_s + _START_S * starting
                self._report(pending[0])
            if workers.failures() or self.team.has(f"failure/{number}"):
                time.sleep(_GRACE_S)
                _share_failures(self.team, number, workers)
                keys = [f"failure/{number}/{rank}" for rank in range(self.team.ranks)]
                failures = [self.team.read(key) for key in keys if self.team.has(key)]
                return dict(min(failures, key=lambda one: (one["status"] != "oom", one["time"])))
            if time.monotonic() > deadline_s:
                return {
                    "status": "failed",
                    "detail": f"no result within {self.plan.timeout_s:g} s (--timeout)",
                }
            time.sleep(_POLL_S)

    def _give_up(self, pending: list[Task], failure: dict[str, Any], started: bool) -> None:
        first, raised = pending[0], "phase" in failure
        if failure.get("fatal") or (self._failed_starts > 1 and not raised):
            raise SweepError(f"The workers did not start: {failure['detail']}\nSee {self.folder / 'logs'}.")
        if not started:
            lost = pending if raised else []
        elif failure.get("phase") == "build" and failure["status"] == "failed" and isinstance(first, Point):
            # The same code would raise the same error for every size.
            lost = [task for task in pending if isinstance(task, Point) and task.needs_no_less_than(first)]
        else:
            lost = [first]
        status = failure["status"] if started else "failed"
        for task in lost:
            self.journal.append({"task": task, "status": status, "detail": failure["detail"]})
        self.journal.refresh()
        self._prune()
        if lost:
            self._report(
                first, f"{first.describe()}: {'out of memory' if status == 'oom' else failure['detail']}"
            )

    def _prune(self) -> None:
        results = self.journal.results
        full = [
            task for task, record in results.items() if record["status"] == "oom" and isinstance(task, Point)
        ]
        for task in self._pending(self.tasks):
            causes = [point for point in full if isinstance(task, Point) and task.needs_no_less_than(point)]
            if causes:
                detail = f"not tried: {causes[0].describe()} ran out of memory"
                self.journal.append({"task": task, "status": "oom", "detail": detail})
        self.journal.refresh()

    def _report(self, task: Task, problem: str | None = None) -> None:
        pending, total = self._pending(self.tasks), len(self.tasks)
        left_s = self._forecast.seconds_left(pending)
        self.on_progress(Progress(total - len(pending), total, left_s, task.describe(), problem))
