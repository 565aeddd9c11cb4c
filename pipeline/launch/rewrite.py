"""Rewrites a launch script for a plan. An edit is kept only if the script then reads as it should."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import islice, takewhile

from pipeline.frameworks.base import Environment
from pipeline.ingest.megatron.arguments import flag_of
from pipeline.launch import edits
from pipeline.launch.changes import Changes, plan_changes
from pipeline.launch.command import Command, Option, Quantity, split_options
from pipeline.launch.flags import megatron_family, per_stage_counts
from pipeline.launch.launcher import PER_STAGE_VARIABLE, environment_line, per_stage_setup, without_per_stage
from pipeline.launch.obsolete import SWITCH, VALUE, VALUES
from pipeline.launch.script import SLURM_SIZES, Script, parse_script
from pipeline.launch.shell.text import Text
from pipeline.launch.sourced import with_sourced_files
from pipeline.spec.errors import InputError
from pipeline.spec.problem import Problem
from pipeline.spec.strategy import Strategy

_MOST_CHARACTERS_READ = 20_000_000
_ANCHORS = ("pipeline_model_parallel_size", "tensor_model_parallel_size", "micro_batch_size", "num_layers")


@dataclass(frozen=True)
class Rewritten:
    code: str
    notes: tuple[str, ...]
    environment: Environment


def rewrite_script(
    script: Script,
    variables: Mapping[str, str],
    problem: Problem,
    strategy: Strategy,
    asked: Collection[str] = (),
) -> Rewritten:
    """`asked` names the options that the search was given."""
    if script.command.is_swift:
        raise InputError(
            f"{script.origin}: ms-swift spells some flags in its own way, so its scripts are read but not "
            "rewritten. Export without --script, and put the flags in by hand."
        )
    if script.command.per_stage_counts:
        script = parse_script(without_per_stage(script.code), script.origin, variables)
    changes = plan_changes(script, problem, strategy, asked)
    try:
        return _rewrite(script, variables, changes, strategy)
    except InputError:
        # A sourced file is never edited: other scripts may source it too.
        code, copied = with_sourced_files(script)
        if not copied:
            raise
    result = _rewrite(parse_script(code, script.origin, variables), variables, changes, strategy)
    note = f"The plan changes flags of {', '.join(copied)}, so the new script holds its own copy of that."
    return replace(result, notes=(*result.notes, note))


def _rewrite(script: Script, variables: Mapping[str, str], changes: Changes, strategy: Strategy) -> Rewritten:
    problem, wanted = changes.problem, changes.corrected | changes.settings
    words = {
        name: SWITCH if value is None else _arity(name) for name, value in wanted.items()
    } | changes.removed
    for name, message in script.doubtful_flags().items():
        if name in words:
            raise InputError(message)
    editor = _Editor(script, variables, words)
    job = problem.job
    editor.resize({"nodes": job.nodes, "devices_per_node": job.devices_per_node, "devices": job.devices})
    # Values first, since a script may derive its switches, and its global batch, from them.
    for name in sorted(wanted, key=lambda name: (wanted[name] is None, name == "global_batch_size")):
        editor.change(name, wanted[name])
    for name in changes.removed:
        editor.delete(name)
    for name, value in changes.settings.items():
        editor.add(name, value)
    environment = megatron_family(problem).environment(problem, strategy.layout)
    for name, value in environment.items():
        editor.set_environment(name, value)
    if counts := per_stage_counts(strategy):
        editor.launch_per_stage(counts)
    return Rewritten(editor.script.code, (*changes.notes, *editor.notes), environment)


def _arity(name: str) -> int:
    return VALUES if name.endswith(("_modules", "_scope")) or name == "cp_comm_type" else VALUE


def _own(option: Option, words: int) -> tuple[Text, ...]:
    """The flag's own values. An unknown word after the first may be a group of other flags."""
    first, later = option.values[: min(words, 1)], option.values[1:words]
    return (*first, *takewhile(lambda word: not word.unknown, later))


class _Editor:
    def __init__(self, script: Script, variables: Mapping[str, str], words: Mapping[str, int]) -> None:
        self.script = script
        self.notes: list[str] = []
        self._variables, self._words = variables, words
        self._settled: list[Callable[[Command], object]] = [self._other_words]
        """What no further edit may change."""
        self._last_added = ""
        self._tries_left = max(100, _MOST_CHARACTERS_READ // len(script.code))

    def _other_words(self, command: Command) -> list[str]:
        """The arguments that are none of the plan's business."""
        words = [command.entry.string]
        sized = {size.option.name for size in command.sizes}
        for option in command.options:
            own = VALUE if option.name in sized else self._words.get(option.name)
            kept = (option.flag, *option.values) if own is None else option.values[len(_own(option, own)) :]
            words += [word.string for word in kept]
        for option in split_options(command.launcher, "-"):
            is_ours = option.name in sized or option.name == "standalone"
            kept = option.values[option.name in sized :] if is_ours else (option.flag, *option.values)
            words += [word.string for word in kept]
        return words

    def _try(self, offers: Iterable[edits.Edit], reaches: Callable[[Command], bool]) -> edits.Edit | None:
        before = [view(self.script.command) for view in self._settled]
        for edit in islice(offers, self._tries_left):
            self._tries_left -= 1
            try:
                script = parse_script(edit.apply(self.script.code), self.script.origin, self._variables)
            except InputError:
                continue
            if reaches(script.command) and [view(script.command) for view in self._settled] == before:
                self.script = script
                return edit
        return None

    def _refusal(self, what: str, text: Text | None = None) -> InputError:
        return InputError(
            f"{self.script.place(text or Text())}: found no way to {what} that leaves the rest of the "
            "command as it is. Export without --script, and put the flags in by hand."
        )

    def _replace(self, flag: str, value: Text, new: str, reaches: Callable[[Command], bool]) -> bool:
        code = self.script.code
        offers = list(edits.replacements(code, value, new))
        edit = self._try(offers, reaches)
        if edit and edit.start != offers[0].start and not value.unknown:
            line = code.count("\n", 0, offers[0].start) + 1
            self.notes.append(
                f"Line {line} is left as it is, since more than {flag} depends on it. "
                f"The new value replaces {code[edit.start : edit.end][:40]} instead."
            )
        return edit is not None

    def resize(self, wanted: Mapping[str, int]) -> None:
        # The scheduler's directive first: the launcher often reads it.
        for index in reversed(range(len(self.script.command.sizes))):
            size = self.script.command.sizes[index]
            number, flag = wanted[size.quantity], size.option.flag.string

            def view(command: Command, index: int = index) -> list[int | None]:
                return [size.number for size in command.sizes[index : index + 1]]

            if size.number is None and size.quantity == "devices_per_node":
                self.notes.append(f"{flag} is left to the script. The plan needs it to be {number}.")
            elif size.number != number:
                reaches = _shows(view, [number])
                if not self._replace(flag, size.value, str(number), reaches):
                    raise self._refusal(f"set {flag} to {number}", size.option.flag)
                self._follow_outside_slurm(size.quantity, size.number, number)
            self._settled.append(view)
        self._settled[1:] = [lambda command: {(size.quantity, size.number) for size in command.sizes}]
        self._state_nodes(wanted["nodes"])

    def _follow_outside_slurm(self, quantity: Quantity, old: int | None, new: int) -> None:
        """The 8 of ${SLURM_NNODES:-8} is what runs without Slurm. A fallback for another size is left."""
        names = "|".join(SLURM_SIZES[quantity])
        pattern = rf"""\$\{{(?:{names}):?[-=]["']?({old})["']?\}}"""
        for match in reversed(list(re.finditer(pattern, self.script.code))):
            self._try([edits.Edit(*match.span(1), str(new))], lambda command: True)

    def _state_nodes(self, nodes: int) -> None:
        """torchrun takes one node unless it is told otherwise."""
        sizes = self.script.command.sizes
        spawner = [size.option for size in sizes if size.option.name == "nproc_per_node"]
        if nodes > 1 and spawner and not any(size.option.name == "nnodes" for size in sizes):
            settled_sizes = self._settled.pop()
            offers = edits.insertions(self.script.code, spawner, "--nnodes", str(nodes))
            if not self._try(
                offers, lambda c: any(s.option.name == "nnodes" and s.number == nodes for s in c.sizes)
            ):
                raise self._refusal("add --nnodes", spawner[0].flag)
            self._settled.append(settled_sizes)
        elif not any(size.quantity != "devices_per_node" for size in sizes) and (nodes > 1 or not spawner):
            self.notes.append(f"The script does not state its node count. Start it on {nodes} node(s).")
        launcher = {
            word.string.partition("=")[0].replace("-", "_"): word for word in self.script.command.launcher
        }
        if nodes > 1 and (word := launcher.get("__standalone")):
            offers = edits.deletions(self.script.code, Option("standalone", word, ()), SWITCH)
            self._try(offers, lambda c: all(word.string != "--standalone" for word in c.launcher))
        meets = {"__master_addr", "__rdzv_endpoint"} & launcher.keys()
        is_local = not meets or any(w.startswith(("localhost", "127.0.0.1")) for w in launcher)
        if nodes > 1 and spawner and is_local:
            self.notes.append(f"On {nodes} nodes, each needs its own node rank and the first node's address.")

    def change(self, name: str, value: str | None) -> None:
        """Put right a flag that is there. If that fails in place, it is deleted, to be added later."""
        view = _view(name, self._words[name])
        while len(view(self.script.command)) > 1 and view(self.script.command) != [value] * len(
            view(self.script.command)
        ):
            self._delete_first(name)
        options = self.script.command.named(name)
        if options and view(self.script.command)[-1] != value:
            option = options[-1]
            if not (
                option.values
                and value
                and self._replace(flag_of(name), option.values[0], value, _shows(view, [value]))
            ):
                self._delete_first(name)
        if self.script.command.named(name):
            self._settled.append(view)

    def delete(self, name: str) -> None:
        while self.script.command.named(name):
            self._delete_first(name)
        self._settled.append(_view(name, SWITCH))

    def _delete_first(self, name: str) -> None:
        option, *rest = self.script.command.named(name)
        offers = edits.deletions(self.script.code, option, len(_own(option, self._words[name])))
        if not self._try(offers, lambda command: len(command.named(name)) <= len(rest)):
            raise self._refusal(f"remove {flag_of(name)}", option.flag)

    def add(self, name: str, value: str | None) -> None:
        command, view = self.script.command, _view(name, self._words[name])
        if command.named(name):
            return
        anchors = [option for anchor in (self._last_added, *_ANCHORS) for option in command.named(anchor)[:1]]
        offers = edits.insertions(self.script.code, [*anchors, *command.options[:20]], flag_of(name), value)
        if not self._try(offers, _shows(view, [value])):
            raise self._refusal(f"add {flag_of(name)}")
        self._settled.append(view)
        self._last_added = name

    def set_environment(self, name: str, value: str | None) -> None:
        def is_right(command: Command) -> bool:
            now = command.environment.get(name, Text()).string
            return now == value if value else now != "1"

        if is_right(self.script.command):
            return
        code, at = self.script.code, self.script.statement
        line = edits.Edit(at, at, environment_line(name, value) + edits.newline_of(code))
        # 8 is CUDA's own default.
        now = self.script.command.environment.get(name, Text())
        in_place = list(edits.replacements(code, now, value or "8"))
        if not self._try([*in_place, line] if value else [line, *in_place], is_right):
            self.notes.append(f"The plan also needs this, on every node: {environment_line(name, value)}")

    def launch_per_stage(self, counts: str) -> None:
        code, at = self.script.code, self.script.first_statement
        # Above the comment that belongs to the first statement, but below the scheduler's directives.
        while (above := code[: max(at - 1, 0)].rpartition("\n")[2]).startswith("# ") and len(above) < at - 1:
            at -= len(above) + 1
        setup = edits.Edit(at, at, per_stage_setup().replace("\n", edits.newline_of(code)))
        self._try([setup], lambda command: True)
        entry = self.script.command.entry
        calls = [f'"${PER_STAGE_VARIABLE}" {counts}', f"${PER_STAGE_VARIABLE} {counts}"]
        offers = edits.insertions_before(self.script.code, entry, calls)
        if not entry.string.endswith(".py") or not self._try(offers, lambda c: c.per_stage_counts == counts):
            raise self._refusal("start the training's .py file through the per-stage launcher", entry)


def _view(name: str, words: int) -> Callable[[Command], list[str | None]]:
    def values(option: Option) -> str | None:
        return " ".join(word.string for word in _own(option, words)) or None

    return lambda command: [values(option) for option in command.named(name)]


def _shows(view: Callable[[Command], object], expected: object) -> Callable[[Command], bool]:
    return lambda command: view(command) == expected
