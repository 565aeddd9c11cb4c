"""The three figures by which a set of predictions is judged, for training and inference alike."""

from collections.abc import Sequence

import numpy as np


def error_percentiles(signed: Sequence[float]) -> tuple[float, float, float]:
    """The median and the 90th percentile of the absolute error, and the median of the signed one."""
    middle, p90 = np.percentile(np.abs(signed), (50, 90))
    return float(middle), float(p90), float(np.median(signed))
