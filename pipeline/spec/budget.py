"""What a whole training run takes: days, device-hours and cost."""

import re
from typing import NamedTuple

from pipeline.spec.errors import InputError

_SCALES = {"": 1.0, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}
_DAYS = {"h": 1 / 24, "hour": 1 / 24, "": 1, "d": 1, "day": 1, "w": 7, "week": 7}
_NUMBER = r"(\d[\d_]*\.?\d*(?:e\+?\d{1,2})?|\.\d+)\s*"


class Budget(NamedTuple):
    tokens: float
    price_per_device_hour: float | None = None
    goodput: float = 1.0
    """The share of the time that goes to training, and not to restarts, checkpoints or evaluation."""
    deadline_days: float | None = None

    def device_hours(self, tokens_per_device_s: float) -> float:
        return self.tokens / tokens_per_device_s / self.goodput / 3600


def parse_tokens(text: object) -> float:
    match = re.fullmatch(_NUMBER + "([kmbgt]?)", str(text).strip().lower())
    tokens = float(match[1].replace("_", "")) * _SCALES[match[2]] if match else 0
    if not 0 < tokens < 1e30:
        raise InputError(f"--tokens {text!r} is not a number of tokens. Write it as 300B, 15T or 1e12.")
    return tokens


def parse_days(text: object) -> float:
    match = re.fullmatch(_NUMBER + "(h|d|w|hour|day|week|)(?:(?<=..[ryk])s)?", str(text).strip().lower())
    days = float(match[1].replace("_", "")) * _DAYS[match[2]] if match else 0
    if not 0 < days < 1e6:
        raise InputError(f"--deadline {text!r} is not a length of time. Write it as 36h, 30d or 6w.")
    return days


def parse_goodput(text: object) -> float:
    match = re.fullmatch(_NUMBER + "(%?)", str(text).strip())
    share = float(match[1].replace("_", "")) / (100 if match[2] else 1) if match else 0
    if not 0 < share <= 1:
        raise InputError(f"--goodput {text!r} is not a share of the time. Write it as 0.9 or 90%.")
    return share


def parse_prices(text: str) -> tuple[float, ...]:
    words = [word.strip().removeprefix("$") for word in text.split(",")]
    if not all(re.fullmatch(_NUMBER, word) for word in words):
        raise InputError(f"--price {text} is not the price of one device for an hour, such as 2.5.")
    return tuple(float(word.replace("_", "")) for word in words)
