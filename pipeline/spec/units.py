"""Units, and sizes as people type them."""

import re

from pipeline.spec.errors import InputError

KIB = 1024
MIB = 1024**2
GIB = 1024**3

DTYPE_BYTES = {"fp32": 4, "bf16": 2, "fp16": 2}
DTYPE_ALIASES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16", "half": "fp16"}

_SIZE = re.compile(r"\s*(\d{1,18}(?:\.\d*)?)\s*([kmgt]i?b|b)\s*", re.IGNORECASE)


def parse_size_bytes(text: str, option: str) -> int:
    """Read '57000MiB' or '80 GB'. A bare number is refused, since tools disagree on its unit."""
    match = _SIZE.fullmatch(text)
    if not match or float(match[1]) <= 0:
        raise InputError(f"{option} {text!r} is not a size. Give a positive number and a unit, as 57000MiB.")
    unit = match[2].lower()
    base: int = 1024 if "i" in unit else 1000
    return round(float(match[1]) * float(base) ** "bkmgt".index(unit[0]))


def parse_imbalance(text: str) -> float:
    """A ratio to the mean, as 1.3, or what it is above the mean, as 30%."""
    match = re.fullmatch(r"\s*(\+?)(\d{1,9}(?:\.\d*|,\d\d?)?|\.\d+)\s*(%|x?)\s*", text)
    if not match:
        raise InputError(f"--imbalance {text!r} is not a ratio. Write 1.3, or 30% for 30% above the mean.")
    number = float(match[2].replace(",", "."))
    if match[3] != "%":
        return number
    if number >= 100 and not match[1]:
        either = f"{number / 100:g} or {1 + number / 100:g}"
        raise InputError(f"--imbalance {text} could be {either} times the mean. Write one of those.")
    return (100 + number) / 100


def describe_size(size_bytes: float) -> str:
    """In the largest unit that it fills, as '512 KiB'."""
    units = ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB"))
    unit, name = next((each for each in units if size_bytes >= each[0]), (1, "B"))
    return f"{size_bytes / unit:.4g} {name}"
