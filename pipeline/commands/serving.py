"""What the commands that serve until they are stopped share."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def until_stopped() -> Iterator[None]:
    """SIGTERM unwinds the block as Ctrl-C does, so that servers are stopped. Neither is a failure."""
    from pipeline.report.terminal import notice

    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        notice("Stopped.")
    finally:
        signal.signal(signal.SIGTERM, before)
