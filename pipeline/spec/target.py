"""The framework and version that a plan must launch on."""

import re
from dataclasses import dataclass
from typing import Literal

from pipeline.spec.errors import InputError

CURRENT_MEGATRON = "0.16"
MINDSPEED_CORES = {
    "1.0": (0, 4),  # Megatron-LM commit bcce6f, from before core 0.5
    "1.1": (0, 6),
    "1.2": (0, 6),
    "1.0.0": (0, 6),
    "2.0.0": (0, 8),
    "2.3.0": (0, 12),
}
"""Each MindSpeed-LLM version, oldest first, and the Megatron core that it installs on."""


@dataclass(frozen=True)
class Target:
    framework: Literal["megatron", "mindspeed"] = "megatron"
    version: str = CURRENT_MEGATRON

    def __str__(self) -> str:
        return f"{self.framework}@{self.version}"

    @property
    def core(self) -> tuple[int, int]:
        """The Megatron core version underneath."""
        if self.framework == "mindspeed":
            return MINDSPEED_CORES[self.version]
        major, minor = re.findall(r"\d+", self.version)[:2]
        return int(major), int(minor)


def parse_target(text: str) -> Target:
    """Read 'megatron', 'megatron@0.12' or 'mindspeed@2.0.0'. A bare name means its newest version."""
    match = re.fullmatch(r"(megatron|mindspeed)(?:-core|-lm|-llm)?(?:[@:=-]+v?(.+))?", text.strip().lower())
    if not match:
        raise InputError(f"Unknown target {text!r}. Use megatron[@CORE_VERSION] or mindspeed[@VERSION].")
    name, version = match.groups()
    if name == "megatron":
        if version and not re.fullmatch(r"0\.\d{1,3}(\D.*)?", version):
            raise InputError(
                f"{version!r} is not a Megatron core version. The targets are megatron[@CORE_VERSION], "
                "as megatron@0.15, and mindspeed[@VERSION]."
            )
        return Target("megatron", version or CURRENT_MEGATRON)
    if version and version not in MINDSPEED_CORES:
        raise InputError(f"Unknown MindSpeed version {version!r}. Known: {', '.join(MINDSPEED_CORES)}.")
    return Target("mindspeed", version or list(MINDSPEED_CORES)[-1])
