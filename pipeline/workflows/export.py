"""Turns a stored candidate into launch flags, a launcher, or the user's own script rewritten."""

import difflib
import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from pipeline.frameworks.megatron_family import MegatronFamily
from pipeline.frameworks.registry import launchable, parse_target
from pipeline.launch.flags import megatron_family
from pipeline.launch.mismatches import mismatches
from pipeline.launch.notes import script_notes
from pipeline.launch.recipe import launch_recipe
from pipeline.launch.rewrite import rewrite_script
from pipeline.launch.script import parse_script
from pipeline.launch.shell.files import load_code
from pipeline.report.terminal import short_id
from pipeline.search.legality import check_strategy
from pipeline.spec.errors import InputError
from pipeline.spec.problem import Problem
from pipeline.spec.result import Candidate
from pipeline.spec.target import Target
from pipeline.store.searches import load_candidate
from pipeline.store.store import Store
from pipeline.workflows.files import is_same_file, refuse_own_files, would_lose, write_whole
from pipeline.workflows.show import not_recommended


@dataclass(frozen=True)
class Export:
    search_id: str
    problem: Problem
    candidate: Candidate
    flags: tuple[str, ...]
    """What every rank is given."""
    environment: Mapping[str, str | None]
    """None is a variable that must not be set."""
    text: str
    """The flags on one line; or a whole script, if one was rewritten or the ranks need different flags."""
    is_script: bool
    notes: tuple[str, ...]
    original: Path | None = None
    original_text: str = ""
    encoding: str = "utf-8"
    is_config: bool = False
    """`text` is the target's config file."""

    def diff(self, new_name: Path) -> str:
        before, after = (text.splitlines() for text in (self.original_text, self.text))
        lines = difflib.unified_diff(before, after, str(self.original), str(new_name), n=1, lineterm="")
        return "\n".join(lines).encode(errors="replace").decode()


def export_candidate(
    store: Store,
    reference: str,
    script: Path | None = None,
    variables: Mapping[str, str] | None = None,
    target: str | None = None,
    with_model: bool = False,
) -> Export:
    """`reference` is SEARCH or SEARCH:RANK. `target` replaces the search's, if it can launch the plan."""
    if variables and script is None:
        raise InputError("--set gives values to the script that is rewritten, and no --script is given.")
    if with_model and script:
        raise InputError("A script has its own model: give --with-model or --script, not both.")
    search, candidate = load_candidate(store, reference, rejections=False)
    problem = search.problem
    if target is not None:
        _check_priced_alike(problem.job.target, parse_target(target))
        problem = replace(problem, job=replace(problem.job, target=parse_target(target)))
    if refusals := check_strategy(problem, candidate.strategy):
        raise InputError(
            f"{problem.job.target} cannot launch {candidate.strategy.describe()}: {'; '.join(refusals)}. "
            f"Search with --target {problem.job.target} for plans that it can."
        )
    export = export_plan(search.search_id, problem, candidate, search.result.notes, with_model)
    export = replace(export, notes=(*not_recommended(search, reference), *export.notes))
    return export if script is None else into_script(export, script, variables or {}, search.options)


def _check_priced_alike(searched: Target, asked: Target) -> None:
    """Megatron's family shares one memory model. Each of the others has its own, and defaults by version."""
    if asked != searched and not all(
        isinstance(launchable(each), MegatronFamily) for each in (searched, asked)
    ):
        raise InputError(
            f"This plan was priced for {searched}, and its time and memory do not hold on {asked}. "
            f"Search with --target {asked}."
        )


def export_plan(
    search_id: str,
    problem: Problem,
    candidate: Candidate,
    search_notes: Iterable[str] = (),
    with_model: bool = False,
) -> Export:
    recipe = launch_recipe(problem, candidate.strategy, search_notes, with_model)
    return Export(
        search_id=search_id,
        problem=problem,
        candidate=candidate,
        flags=recipe.flags,
        environment=recipe.environment,
        text=recipe.text if recipe.is_script or recipe.config else recipe.flags_line + "\n",
        is_config=recipe.config is not None,
        is_script=recipe.is_script,
        notes=(*recipe.notes, *([] if candidate.fits else ["This plan does not fit the memory limit."])),
    )


def as_launcher(export: Export) -> Export:
    return replace(
        export, text=launch_recipe(export.problem, export.candidate.strategy).launcher, is_script=True
    )


def into_script(
    export: Export, path: Path, variables: Mapping[str, str], asked: Collection[str] = ()
) -> Export:
    megatron_family(export.problem)
    code, encoding = load_code(path)
    script = parse_script(code, str(path), variables)
    problem, strategy = export.problem, export.candidate.strategy
    rewritten = rewrite_script(script, variables, problem, strategy, asked)
    notes = (*export.notes, *script_notes(script), *rewritten.notes, *mismatches(script, problem, strategy))
    if variables:
        notes += ("The new script is right when it is started with the values that --set gave.",)
    return replace(
        export,
        text=rewritten.code,
        is_script=True,
        environment=rewritten.environment,
        notes=notes,
        original=path,
        original_text=code,
        encoding=encoding,
    )


def default_script_path(export: Export, original: Path) -> Path:
    """Beside the original, where its relative paths still hold, and never on top of another file."""
    stem = f"{original.stem}.{short_id(export.search_id)}-rank{export.candidate.rank}"
    path, copies = original.with_name(stem + original.suffix), 1
    while os.path.lexists(path):
        copies += 1
        path = original.with_name(f"{stem}-{copies}{original.suffix}")
    return path


def save_export(export: Export, path: Path, home: Path, text: str | None = None, force: bool = False) -> None:
    """Writes the file whole or not at all. `text` replaces the export's own."""
    data = (export.text if text is None else text).encode(export.encoding, "surrogateescape")
    refuse_own_files(path, home)
    original = export.original
    if original and is_same_file(path, original):
        raise InputError(f"{path} is the script itself, which is never overwritten. Name a new file with -o.")
    if not force and would_lose(path, data):
        hint = "" if original else " To rewrite a launch script for the plan, give it as --script."
        raise InputError(f"{path} exists. Name a new file with -o, or add --force to replace it.{hint}")
    # A script may hold tokens, and be private for that reason.
    write_whole(path, data, home, executable=export.is_script and text is None, mode_of=original)
