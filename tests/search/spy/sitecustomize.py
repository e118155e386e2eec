"""On PYTHONPATH, records each address that a Python process names, and refuses all but loopback."""

import os
import sys

_HOST_AT = {
    "socket.bind": lambda args: args[1],
    "socket.connect": lambda args: args[1],
    "socket.sendto": lambda args: args[1],
    "socket.sendmsg": lambda args: args[1],
    "socket.getaddrinfo": lambda args: args,
    "socket.gethostbyname": lambda args: args,
    "socket.gethostbyaddr": lambda args: args,
}


def _record(line):
    with open(os.environ["SPY_LOG"], "a") as log:
        log.write(f"{line}\n")


def _hook(event, args):
    address = _HOST_AT[event](args) if event in _HOST_AT else None
    if isinstance(address, tuple):
        _record(f"{event} {address[0]}")
        if address[0] not in ("127.0.0.1", "::1", "localhost"):
            raise OSError(f"{address[0]} is not loopback")


_record(f"started {' '.join(sys.orig_argv[1:4])}")
sys.addaudithook(_hook)
