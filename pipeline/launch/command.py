"""A training command taken apart: the launcher and its sizes, the entry point, and Megatron's options."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NamedTuple

from pipeline.ingest.megatron.arguments import name_of
from pipeline.launch.shell.commands import Launch
from pipeline.launch.shell.text import Text

PER_STAGE_FILE = "stagewise_per_stage.py"
_MEGATRON_FLAG = re.compile(
    r"--(num-layers|(tensor|pipeline)-model-parallel-size|(micro|global)-batch-size)\b(?![-_])"
)
_SWIFT_COMMANDS = ("sft", "pt", "rlhf")
"""ms-swift's `megatron sft` and its like take Megatron's flags with underscores."""
_OTHER_TOOL = re.compile(r"convert|ckpt|checkpoint|preprocess|generat|infer|evaluat|server|merge")

Quantity = Literal["nodes", "devices_per_node", "devices"]
_SPAWNER_SIZES: dict[str, Quantity] = {
    "nnodes": "nodes",
    "num_nodes": "nodes",
    "num_machines": "nodes",
    "nproc_per_node": "devices_per_node",
    "num_gpus": "devices_per_node",
    "local_worker_num": "devices_per_node",
    "num_processes": "devices",
    "worker_num": "devices",
}
"""Of torchrun, deepspeed, accelerate and msrun, which start one process per device."""
_ARGUMENT_SIZES: dict[str, Quantity] = {
    "actor_num_nodes": "nodes",
    "actor_num_gpus_per_node": "devices_per_node",
}
"""Of slime, which starts its workers through Ray."""
_SWIFT_SIZES: dict[str, Quantity] = {"NNODES": "nodes", "NPROC_PER_NODE": "devices_per_node"}
_SCHEDULER_SIZES: dict[str, Quantity] = {
    "nodes": "nodes",
    "N": "nodes",
    "gpus_per_node": "devices_per_node",
    "gres": "devices_per_node",
    "gpus": "devices",
    "G": "devices",
}
_TASKS, _TASKS_PER_NODE = ("ntasks", "n", "np"), ("ntasks_per_node", "ppn", "npernode")
_SCHEDULER = re.compile(r"(.*/)?(srun|sbatch|mpirun|mpiexec)")


class Option(NamedTuple):
    name: str
    flag: Text
    values: tuple[Text, ...]

    @property
    def value(self) -> str | None:
        return self.values[0].string if self.values else None


class Size(NamedTuple):
    """One place that states the size of the cluster."""

    quantity: Quantity
    option: Option
    value: Text

    @property
    def number(self) -> int | None:
        """Of an elastic range such as 2:4, the largest."""
        match = re.fullmatch(r"(?:\d+[-:])?(\d{1,18})", self.value.string)
        return int(match[1]) or None if match else None


@dataclass(frozen=True)
class Command:
    launcher: tuple[Text, ...]
    entry: Text
    arguments: tuple[Text, ...]
    options: tuple[Option, ...]
    sizes: tuple[Size, ...]
    """The launcher's first, then the scheduler's."""
    per_stage_counts: str | None
    """The recompute counts, if the command goes through our per-stage launcher."""
    line: int
    environment: Mapping[str, Text]

    def named(self, name: str) -> list[Option]:
        return [option for option in self.options if option.name == name]

    @property
    def is_swift(self) -> bool:
        return _swift_index((*self.launcher, self.entry)) is not None

    @property
    def trains(self) -> bool:
        """Scripts also convert checkpoints or evaluate, with many of the same flags."""
        name = self.entry.string.rpartition("/")[2]
        return not _OTHER_TOOL.search(name) or "train" in name


def _swift_index(words: Sequence[Text]) -> int | None:
    for index, (program, word) in enumerate(pairwise(words[:40]), 1):
        if program.string.rpartition("/")[2] == "megatron" and word.string in _SWIFT_COMMANDS:
            return index
    return None


def is_megatron_command(words: Sequence[Text]) -> bool:
    """Only a program that can start Python counts: a logging function may be given the flags too."""
    if words[0].string.startswith("-") or words[0].string in ("grep", "sed", "awk", "logger", "tee"):
        return False
    return _swift_index(words) is not None or (
        any(
            _MEGATRON_FLAG.match(word.string)
            or re.search(r"(^|/)(pre|post)train_(gpt|llama|qwen|deepseek|mamba)\w*\.py$", word.string[-200:])
            for word in words[1:]
        )
        and not re.fullmatch(r"cp|mv|ln|ls|cat|rm|chmod|pkill|pgrep|scp|rsync|git", words[0].string)
    )


def split_options(words: Sequence[Text], marker: str = "--") -> list[Option]:
    """Each flag with the words that follow it; --flag=value and srun's -N4 are cut in two."""
    options: list[tuple[Text, list[Text]]] = []
    for word in words:
        if word.string.startswith(marker):
            glued = re.match(r"(-[^=]+)=|(-[NnG])(?=\d)", word.string)
            flag = Text(word.cut(0, len(glued[1] or glued[2]))) if glued else word
            options.append((flag, [Text(word.cut(glued.end(), len(word.string)))] if glued else []))
        elif options:
            options[-1][1].append(word)
    return [Option(name_of(flag.string), flag, tuple(values)) for flag, values in options]


def take_apart(launch: Launch, directives: Sequence[Option]) -> Command:
    words = launch.words
    at = _swift_index(words) or _entry_index(words)
    launcher, counts = words[:at], None
    if at > 1 and words[at - 2].string.endswith(PER_STAGE_FILE):
        launcher, counts = words[: at - 2], words[at - 1].string
    prefixes = (re.match(r"([A-Za-z_]\w*)=", word.string) for word in launcher)
    by_env = {m[1]: Text(w.cut(m.end(), len(w.string))) for m, w in zip(prefixes, launcher, strict=True) if m}
    options, environment = tuple(split_options(words[at + 1 :])), {**launch.environment, **by_env}
    own = [
        Size(_ARGUMENT_SIZES[o.name], o, o.values[0])
        for o in options
        if o.name in _ARGUMENT_SIZES and o.values
    ]
    if _swift_index(words):
        for name in filter(environment.__contains__, _SWIFT_SIZES):
            option = Option(name.lower(), Text.plain(name), (environment[name],))
            own.append(Size(_SWIFT_SIZES[name], option, environment[name]))
    return Command(
        launcher=launcher,
        entry=words[at],
        arguments=words[at + 1 :],
        options=options,
        sizes=(*own, *_sizes(launcher, directives)),
        per_stage_counts=counts,
        line=launch.line,
        environment=environment,
    )


def _entry_index(words: Sequence[Text]) -> int:
    first_flag = next((n for n, word in enumerate(words) if _MEGATRON_FLAG.match(word.string)), len(words))
    strings = [word.string for word in words[:first_flag]]
    for index, string in enumerate(strings):
        if string.endswith(".py") and not string.endswith((PER_STAGE_FILE, "launcher.py")):
            return index
    # A module, a program, or a path that is unknown: the last word that is no option's value.
    for index in reversed(range(1, len(strings))):
        before = strings[index - 1]
        if not strings[index].startswith("-") and (
            not before.startswith("-") or before == "-m" or "=" in before
        ):
            return index
    return 0


def _sizes(launcher: Sequence[Text], directives: Sequence[Option]) -> tuple[Size, ...]:
    options = split_options(launcher, "-")
    sizes = [
        Size(_SPAWNER_SIZES[o.name], o, o.values[0]) for o in options if o.name in _SPAWNER_SIZES and o.values
    ]
    spawns = bool(sizes) or any(re.search("torchrun|torch.distributed|deepspeed", w.string) for w in launcher)
    quantities = dict(_SCHEDULER_SIZES)
    # Under a spawner the scheduler starts one task a node; without one, one task a device.
    quantities |= dict.fromkeys(_TASKS, "nodes" if spawns else "devices")
    quantities |= {} if spawns else dict.fromkeys(_TASKS_PER_NODE, "devices_per_node")
    scheduled = options if any(_SCHEDULER.fullmatch(word.string) for word in launcher) else []
    several_nodes = any(size.quantity == "nodes" and size.number != 1 for size in sizes)
    for option in (*scheduled, *directives):
        value = device_count(option) if option.values and option.name in quantities else None
        # A loop over hosts calls `srun -N 1` once for each.
        if value and not (option in scheduled and several_nodes and value.string == "1"):
            sizes.append(Size(quantities[option.name], option, value))
    return tuple(sizes)


def device_count(option: Option) -> Text | None:
    """The option's value, without the 'gpu:a100:' that Slurm allows in front."""
    value = option.values[0]
    if option.name == "gres" and not re.fullmatch(r"[gn]pu(:[\w-]+)?:[^:,]+", value.string):
        return None
    return Text(value.cut(value.string.rfind(":") + 1, len(value.string)))
