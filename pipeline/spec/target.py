"""The framework and version that a plan must launch on, as a search records them."""

from dataclasses import dataclass

CURRENT_MEGATRON = "0.21"


@dataclass(frozen=True)
class Target:
    """`frameworks.registry` reads one from its name, and finds its rules."""

    framework: str = "megatron"
    version: str = CURRENT_MEGATRON

    def __str__(self) -> str:
        return f"{self.framework}@{self.version}"
