"""The trainer_state.json of Hugging Face's Trainer."""

import re
from math import isfinite
from pathlib import Path
from statistics import median
from typing import Any

from pipeline.ingest.logs.supplied import completed, logged_run
from pipeline.ingest.logs.timings import Timings
from pipeline.ingest.text import read_json
from pipeline.spec.errors import InputError
from pipeline.spec.limits import MAX_TRAINER_STATE_BYTES
from pipeline.spec.run import MeasuredRun, RunSetup

_TO_TIME_STEPS = "Train with include_num_input_tokens_seen, which adds train_runtime to every entry."
_LARGEST = 1e15


def is_trainer_state(head: str) -> bool:
    return re.search(r'"log_history"\s*:', head) is not None


def is_trainer_output(head: str) -> bool:
    return "{'loss': " in head


def refuse_output(path: Path, _: RunSetup) -> tuple[list[MeasuredRun], list[str]]:
    raise InputError(
        f"{path} is what Trainer prints, which has no step numbers and only rounded times. Give the "
        "trainer_state.json from its output folder or from a checkpoint."
    )


def read_trainer_state(path: Path, supplied: RunSetup) -> tuple[list[MeasuredRun], list[str]]:
    state = read_json(path, MAX_TRAINER_STATE_BYTES)
    history = state.get("log_history")
    if not isinstance(history, list) or not all(isinstance(entry, dict) for entry in history):
        raise InputError(f"{path}: log_history must be a list of objects, as Trainer writes it.")
    timings, remarks = Timings(), list[str]()
    tokens = _add_steps(timings, history)
    if not len(timings):
        _add_summary(path, timings, history)
    losses = [entry["loss"] for entry in history if isinstance(entry.get("loss"), float)]
    if losses and not isfinite(losses[-1]):
        timings.mark_nan_loss()
    micro_batch = int(_number(state, "train_batch_size") or 0) or None
    setup = completed(RunSetup("transformers", micro_batch=micro_batch), supplied, remarks)
    timed = timings.finish(remarks, setup.global_batch)
    if len(timings) == 1:
        remarks.append(f"It has one timing, the mean of the whole run. {_TO_TIME_STEPS}")
    timed = timed._replace(measured=timed.measured._replace(step_tokens=median(tokens) if tokens else None))
    # Every such file has the same name, so its folder tells more.
    name = (path.resolve().parent.name or path.stem) if path.stem.lower() == "trainer_state" else path.stem
    run, notices = logged_run(path, name, setup, timed, {}, remarks)
    return [run], notices


def _number(entry: dict[str, Any], key: str) -> float | None:
    try:
        number = float(entry[key])
    except (KeyError, TypeError, ValueError, OverflowError):
        return None
    return number if 0 <= number < _LARGEST else None


def _add_steps(timings: Timings, history: list[dict[str, Any]]) -> list[float]:
    """Returns each timing's tokens a step. The file's runtime and tokens are running totals."""
    last_step, last_s, last_tokens, evaluating_s = 0, 0.0, 0.0, 0.0
    tokens = []
    for entry in history:
        step, runtime_s = int(_number(entry, "step") or 0), _number(entry, "train_runtime")
        if "loss" not in entry:
            pause_s = sum(
                _number(entry, key) or 0
                for key in entry
                if key.startswith("eval") and key.endswith("_runtime")
            )
            if pause_s:
                timings.pauses.add_timed("evaluation", len(timings) - 1, pause_s)
                evaluating_s += pause_s
        elif runtime_s is not None and step > last_step:
            if runtime_s <= last_s:  # Resumed from a checkpoint, with a new clock.
                timings.restart()
                last_s = evaluating_s = 0.0
            seen = _number(entry, "num_input_tokens_seen") or 0.0
            timings.add(step, max(runtime_s - last_s - evaluating_s, 0.0) / (step - last_step))
            if seen > last_tokens:
                tokens.append((seen - last_tokens) / (step - last_step))
            last_step, last_s, last_tokens, evaluating_s = step, runtime_s, seen, 0.0
    return tokens


def _add_summary(path: Path, timings: Timings, history: list[dict[str, Any]]) -> None:
    last: dict[str, Any] = next((entry for entry in reversed(history) if "train_runtime" in entry), {})
    runtime_s, steps = _number(last, "train_runtime"), int(_number(last, "step") or 0)
    if not (runtime_s and steps):
        raise InputError(
            f"{path} holds no times. Give the file that save_state() writes when training ends. "
            f"{_TO_TIME_STEPS}"
        )
    evaluating_s = sum(time_s for _, _, time_s in timings.pauses.timed)
    timings.add(steps, (runtime_s - evaluating_s if evaluating_s < runtime_s else runtime_s) / steps)
