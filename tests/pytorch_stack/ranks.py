"""Runs a function on two CPU ranks, with the variables that torchrun would set."""

import multiprocessing.connection
import os
import socket
import sys

RANKS = 2


def on_two_ranks(work, *arguments):
    """The ranks are forked, so what the caller has imported is not imported again."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=_as_rank, args=(rank, port, work, arguments)) for rank in range(RANKS)]
    for process in ranks:
        process.start()
    waiting = {process.sentinel: process for process in ranks}
    while waiting:
        for ended in map(waiting.pop, multiprocessing.connection.wait(list(waiting))):
            ended.join()
            if ended.exitcode:  # The other would wait for it for ever.
                for process in waiting.values():
                    process.kill()
                sys.exit(1)


def _as_rank(rank, port, work, arguments):
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS), LOCAL_WORLD_SIZE=str(RANKS)
    )
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    work(*arguments)
