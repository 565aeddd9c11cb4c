"""Records every connection and name lookup that Python makes, and refuses those that would leave the machine.

Python imports this file at start-up when its folder is on PYTHONPATH, so it covers child processes too.
"""

import ipaddress
import os
import sys

_LOG = os.environ["NETWORK_LOG"]
_LOOKUPS = ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr")
_SENDS = ("socket.connect", "socket.sendto", "socket.sendmsg")


def _is_local(host):
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host in ("localhost", "", None)


def _watch(event, arguments):
    if event in _LOOKUPS:
        host = arguments[0]
    elif event in _SENDS and isinstance(arguments[1], tuple):  # Any other address is a Unix socket's path.
        host = arguments[1][0]
    else:
        return
    host = host.decode() if isinstance(host, bytes) else host
    with open(_LOG, "a") as log:  # noqa: PTH123 (pathlib is not loaded this early)
        log.write(f"{'local' if _is_local(host) else 'outside'} {event} {host}\n")
    if not _is_local(host):
        raise PermissionError(f"{event} for {host} is refused in this test")


sys.addaudithook(_watch)
