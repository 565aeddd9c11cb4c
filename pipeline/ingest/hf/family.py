"""How one family of models is read from its config."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from pipeline.ingest.hf.keys import Config


class Family(NamedTuple):
    fields: Mapping[str, Any]
    """Fields of `Model`: each a value, or a function of the config."""
    defaults: Mapping[str, Any] = {}
    """For keys that a config leaves out."""
    nested_defaults: Mapping[str, Any] = {}
    """The main sizes too, for a `text_config`: transformers leaves their defaults out of it."""
    refused: Mapping[str, str] = {}
    """Switches that `Model` cannot describe, and what each turns on."""
    joint: Callable[[Config], Mapping[str, Any]] = lambda config: {}
    """Fields that depend on each other, and are read together."""
    harmless: tuple[str, ...] = ()
    """Keys that change no cost in this family, though they might in another."""
    implied: Mapping[str, Any] = {}
    """Keys that restate what `fields` take for granted, with the value that agrees."""

    def but(self, defaults: Mapping[str, Any] | None = None, **fields: Any) -> "Family":
        return self._replace(fields={**self.fields, **fields}, defaults={**self.defaults, **(defaults or {})})

    def knowing(self, *harmless: str, **implied: Any) -> "Family":
        return self._replace(harmless=(*self.harmless, *harmless), implied={**self.implied, **implied})
