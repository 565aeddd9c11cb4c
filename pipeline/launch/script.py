"""Finds the training command of a launch script. The script is read, never run."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice

from pipeline.ingest.megatron.arguments import Arguments, name_of
from pipeline.launch.command import (
    Command,
    Option,
    Quantity,
    device_count,
    is_megatron_command,
    split_options,
    take_apart,
)
from pipeline.launch.shell.commands import Stop
from pipeline.launch.shell.expand import Source
from pipeline.launch.shell.interpreter import Interpreter
from pipeline.launch.shell.scope import Reading, Scope, Sourced
from pipeline.launch.shell.text import HOLE, Piece, Text, Unknown
from pipeline.spec.errors import InputError

_MOST_PLACES = 2000
"""Flags past these are blamed on the command's line: finding a line takes a pass over the script."""
_DIRECTIVE = re.compile(r"^#SBATCH[ \t]([^#\n]*)", re.MULTILINE)
SLURM_SIZES: dict[Quantity, tuple[str, ...]] = {
    "nodes": ("SLURM_NNODES", "SLURM_JOB_NUM_NODES"),
    "devices": ("SLURM_NTASKS", "SLURM_NPROCS"),
    "devices_per_node": ("SLURM_GPUS_PER_NODE", "SLURM_GPUS_ON_NODE"),
}
_SLURM_VARIABLES = {
    ("nodes", "N"): SLURM_SIZES["nodes"],
    ("ntasks", "n"): SLURM_SIZES["devices"],
    ("ntasks_per_node",): ("SLURM_NTASKS_PER_NODE",),
    ("gpus_per_node", "gres"): SLURM_SIZES["devices_per_node"],
}
"""What Slurm sets from each directive."""


@dataclass(frozen=True)
class Script:
    origin: str
    code: str
    command: Command
    statement: int
    """Where the outermost statement that launches begins."""
    first_statement: int
    taken_as_unset: tuple[Unknown, ...]
    unused_variables: tuple[str, ...]
    """Given with --set, but never read from outside."""
    sourced: tuple[Sourced, ...]

    def place(self, text: Text) -> str:
        start = next((piece.start for piece in text.pieces if piece.start is not None), None)
        line = self.command.line if start is None else self.code.count("\n", 0, start) + 1
        return f"{self.origin}, line {line}"

    def explain(self, subject: str, unknown: Unknown) -> str:
        return _explain(self.origin, subject, unknown)

    def arguments(self) -> Arguments:
        # Of a flag that is passed twice, the last counts.
        options = {option.name: option for option in self.command.options}
        values = {name: o.value if o.value and HOLE not in o.value else "True" for name, o in options.items()}
        lists = {
            name: tuple(word.string for word in option.values if not word.unknown)
            for name, option in options.items()
        }
        places = {name: self.place(option.flag) for name, option in islice(options.items(), _MOST_PLACES)}
        unknown = {
            name: self.explain(option.flag.string, cause)
            for name, option in options.items()
            if option.values and (cause := option.values[0].unknown)
        }
        unknown |= self.doubtful_flags()
        return Arguments(values, f"{self.origin}, line {self.command.line}", places, unknown, lists)

    def doubtful_flags(self) -> dict[str, str]:
        """Flags that a branch may or may not add, each with the message that says so."""
        causes = [piece.unknown for word in self.command.arguments for piece in word.pieces if piece.unknown]
        return {
            name_of(flag): self.explain(f"whether {flag} is passed", cause)
            for cause in causes
            for flag in re.findall(r"--[a-z][\w-]*", cause.maybe)
        }


def parse_script(code: str, origin: str, variables: Mapping[str, str]) -> Script:
    given = {name.lstrip("$"): value for name, value in variables.items()}
    reading = Reading(origin, code, given)
    directives = _directives(code)
    shell = Interpreter(_first_scope(reading, directives), is_megatron_command)
    statements: list[int] = []
    ending = ""
    try:
        source = Source(Text([Piece(code.replace(HOLE, "?"), 0)]), shell.scope)
        for node in source.syntax.root.named_children:
            reading.allow(node.end_byte - node.start_byte)
            try:
                shell.run(source, node)
            finally:
                statements += [node.start_byte] * (len(shell.launches) - len(statements))
    except Stop as stop:
        ending = f", line {stop.line}: the script stops here ({stop.word}), before any training command."
        ending += _guard(reading, stop)
    except RecursionError:
        raise reading.refusal("the script nests or recurses too deeply to read.") from None
    if not shell.launches:
        raise InputError(origin + (ending or _no_command(code)) + _assumptions(shell))
    commands = [take_apart(launch, directives) for launch in shell.launches]
    chosen = [n for n, command in enumerate(commands) if command.trains] or list(range(len(commands)))
    for other in chosen[1:]:
        if _essence(commands[other]) != _essence(commands[chosen[0]]):
            raise _several_jobs(origin, shell, chosen[0], other)
    return Script(
        origin=origin,
        code=code,
        command=commands[chosen[0]],
        statement=statements[chosen[0]],
        first_statement=source.syntax.root.named_children[0].start_byte,
        taken_as_unset=tuple(shell.taken_as_unset.values()),
        unused_variables=tuple(name for name in given if name not in reading.used and not name.isdigit()),
        sourced=tuple(reading.sourced),
    )


def _explain(origin: str, subject: str, unknown: Unknown) -> str:
    if not unknown.name:
        return (
            f"{origin}, line {unknown.line}: {subject} depends on something that {unknown.reason}. "
            "Write its value there, or put it in a variable and give that with --set NAME=VALUE."
        )
    return (
        f"{origin}, line {unknown.line}: {subject} depends on ${unknown.name}, which {unknown.reason}. "
        f"Give it with --set {unknown.name}=VALUE."
    )


def _directives(code: str) -> list[Option]:
    options = []
    for line in _DIRECTIVE.finditer(code):
        words = [
            Text([Piece(word[0], line.start(1) + word.start())]) for word in re.finditer(r"\S+", line[1])
        ]
        options += split_options(words, "-")
    return options


def _first_scope(reading: Reading, directives: list[Option]) -> Scope:
    scope = Scope(reading, exported=set(reading.given))
    numbers = sorted((name for name in reading.given if re.fullmatch(r"[1-9]\d{0,3}", name)), key=int)
    scope.set("@", {number: Text.plain(reading.given[number]) for number in numbers})
    for spellings, names in _SLURM_VARIABLES.items():
        counts = [device_count(option) for option in directives if option.name in spellings and option.values]
        for name in set(names) - set(reading.given):
            if counts and counts[-1] and counts[-1].string.isdigit():
                scope.set(name, {"0": counts[-1]})
                scope.exported.add(name)
    return scope


def _essence(command: Command) -> list[str]:
    """What makes two commands the same job: nodes often differ in their rank and their log file."""
    return [word.string for word in (*command.arguments, *(size.value for size in command.sizes))]


def _guard(reading: Reading, stop: Stop) -> str:
    if outside := reading.from_outside(stop.tested):
        names = " and ".join(f"${name}" for name in outside)
        return f" Its condition rests on {names}. Give {' '.join(f'--set {name}=VALUE' for name in outside)}."
    names = " and ".join(f"${name}" for name in dict.fromkeys(stop.tested))
    return f" Its condition rests on {names}, which the script sets itself: change it there." if names else ""


def _no_command(code: str) -> str:
    launcher = re.search(r"^[^#\n]*?\b(torchrun|deepspeed|srun|python3?|accelerate)\b", code, re.MULTILINE)
    line = code.count("\n", 0, launcher.start() if launcher else len(code.rstrip())) + 1
    return (
        f", line {line}: no Megatron-style training command is reached. Stagewise reads scripts that pass "
        "flags such as --num-layers and --tensor-model-parallel-size to Megatron-LM or MindSpeed-LLM."
        + " For torchtitan or DeepSpeed, give the config file itself."
        * bool(re.search("torchtitan|deepspeed", code))
    )


def _assumptions(shell: Interpreter) -> str:
    names = ", ".join(f"${name}" for name in shell.taken_as_unset)
    return f" Taken as unset: {names}; give values with --set NAME=VALUE." if names else ""


def _several_jobs(origin: str, shell: Interpreter, first: int, second: int) -> InputError:
    one, two = shell.launches[first], shell.launches[second]
    lines = f"lines {one.line} and {two.line}" if one.line != two.line else f"line {one.line}"
    if doubt := one.doubt or two.doubt:
        return InputError(_explain(origin, f"which of the training commands on {lines} runs", doubt))
    return InputError(
        f"{origin}, line {two.line}: the script launches several different jobs ({lines}). Keep one of them."
    )
