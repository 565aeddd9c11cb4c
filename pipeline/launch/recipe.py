"""The whole launch of a plan. The terminal, the page, the HTML report and MLflow all show this one."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pipeline.frameworks.base import ConfigFile
from pipeline.frameworks.megatron import Megatron
from pipeline.frameworks.megatron_family import words_of
from pipeline.frameworks.registry import launchable
from pipeline.launch.flags import per_stage_counts
from pipeline.launch.launcher import environment_line, launcher_script
from pipeline.launch.model_flags import model_settings
from pipeline.spec.errors import OTHER_MODEL, InputError
from pipeline.spec.option import option_name
from pipeline.spec.problem import Problem
from pipeline.spec.strategy import Strategy

SAVED_AS = "Saved as"
"""How the note begins that holds the command for a config file."""


@dataclass(frozen=True)
class LaunchRecipe:
    environment: Mapping[str, str | None]
    """For every node. None is a variable that must not be set."""
    flags: tuple[str, ...]
    """What every rank is given. They are not the whole plan if there are `per_stage_counts`."""
    per_stage_counts: str | None
    """The layers that each stage recomputes in a chunk, where they differ. No flag can say that."""
    launcher: str
    """A whole script, whose arguments are the entry point and the model's flags."""
    notes: tuple[str, ...]
    """Warnings come first."""
    config: ConfigFile | None = None
    """For a target that is told by a file."""

    @property
    def is_script(self) -> bool:
        """Whether only the launcher starts the plan."""
        return self.per_stage_counts is not None

    @property
    def flags_line(self) -> str:
        return shlex.join(self.flags)

    @property
    def text(self) -> str:
        """All that the launch needs, to be shown or saved: environment and flags, a launcher or a file."""
        if self.is_script:
            return self.launcher
        if self.config:
            return self.config.text
        lines = [environment_line(name, value) for name, value in self.environment.items()]
        return "\n".join([*lines, self.flags_line]) + "\n"


def launch_recipe(
    problem: Problem, strategy: Strategy, search_notes: Iterable[str] = (), with_model: bool = False
) -> LaunchRecipe:
    """Of `search_notes`, the warnings on the model are repeated. InputError if no flags can tell the plan."""
    framework = launchable(problem.job.target)
    flags, environment = framework.flags(problem, strategy), framework.environment(problem, strategy.layout)
    if with_model:
        flags = [*_model_flags(problem, flags), *flags]
    notes = [note for note in search_notes if note.startswith(OTHER_MODEL)]
    if advice := framework.advice_against(problem, strategy.layout):
        notes.append(f"Warning: {advice}.")
    if config := framework.config_file(problem, strategy):
        notes.append(f"{SAVED_AS} {config.name}, it starts with: {start_command(problem, strategy)}")
    notes += [*framework.version_notes(), *framework.launch_notes(problem, strategy)]
    if problem.job.training.packed_mean_len:
        notes.append(
            "The price has attention within packed documents. The export does not turn that on: your data "
            "loader must pass the documents' boundaries."
        )
    if tower := next((block for block in problem.profile.blocks if block.role == "vision_layer"), None):
        notes.append(
            f"The plan has the vision tower {'frozen' if tower.frozen else 'trained'} on the first stage. "
            "No flag says so: your entry point must build it that way."
        )
    return LaunchRecipe(
        environment=environment,
        flags=tuple(flags),
        config=config,
        per_stage_counts=per_stage_counts(strategy),
        launcher=launcher_script(problem, strategy, environment, flags),
        notes=tuple(sorted(dict.fromkeys(notes), key=lambda note: not note.startswith("Warning"))),
    )


def start_command(problem: Problem, strategy: Strategy, path: Path | None = None) -> str | None:
    """What each node runs to start a config file that is saved at `path`. None for a target without one."""
    framework, job = launchable(problem.job.target), problem.job
    if (config := framework.config_file(problem, strategy)) is None:
        return None
    path, environment = path or Path(config.name), framework.environment(problem, strategy.layout)
    if "{module}" in config.command and path.parent != Path():
        environment["PYTHONPATH"] = str(path.parent)
    words = [f"{name}={shlex.quote(str(value))}" for name, value in environment.items()]
    words.append(f"torchrun --nnodes {job.nodes} --nproc_per_node {job.devices_per_node}")
    words += ["--rdzv_backend c10d --rdzv_endpoint $MASTER_ADDR:29500"] * (job.nodes > 1)
    words.append(config.command.format(path=shlex.quote(str(path)), module=shlex.quote(path.stem)))
    return " ".join([*words, *map(shlex.quote, framework.flags(problem, strategy))])


def _model_flags(problem: Problem, plan_flags: Sequence[str]) -> list[str]:
    framework, shape = launchable(problem.job.target), problem.profile.shape
    if type(framework) is not Megatron or shape is None:
        cause = (
            f"The profile {problem.profile.name} has no shape"
            if shape is None
            else f"{framework} spells them otherwise"
        )
        raise InputError(f"{cause}, so the model's flags are unknown. Export without --with-model.")
    settings = model_settings(shape, problem.job.seq_len, framework.core)
    return words_of({name: value for name, value in settings.items() if option_name(name) not in plan_flags})
