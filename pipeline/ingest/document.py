"""Checks a JSON or TOML document against a pydantic model, and reports in our words."""

import re
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, StringConstraints, ValidationError

from pipeline.ingest.table import MAX_NUMBER
from pipeline.ingest.text import without_colours
from pipeline.spec.errors import InputError

Document = TypeVar("Document", bound=BaseModel)


def _without_controls(value: object) -> object:
    return re.sub(r"[\x00-\x1f]", " ", without_colours(value)) if isinstance(value, str) else value


Text = Annotated[
    str, StringConstraints(strip_whitespace=True, min_length=1), BeforeValidator(_without_controls)
]
Count = Annotated[int, Field(ge=1, le=MAX_NUMBER)]


def validated(model: type[Document], values: object, path: Path) -> Document:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem["loc"]).lstrip(".")
    if problem["type"] == "missing":
        raise InputError(f"{path}: key {key} is missing. Add it.")
    advice = {"string_type": "It must be text, in quotes", "model_type": "It must be an object, in braces"}
    found = repr(problem["input"])[:60]
    raise InputError(f"{path}: key {key} is {found}. {advice.get(problem['type'], problem['msg'])}.")
