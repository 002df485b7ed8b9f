"""A network namespace that has only loopback, so that nothing a peer does can leave the machine.

The whole benchmark moves into it, which gives every contender the same network.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys
from typing import NoReturn

_SIOCSIFFLAGS = 0x8914
_IFF_UP = 0x1
_SELF = [sys.executable, "-m", "benchmarks.isolation"]


class Unavailable(Exception):
    """Says why there is no such namespace to be had."""


def isolated() -> bool:
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def restart_isolated(arguments: list[str]) -> NoReturn:
    """Replace this process by `python -m benchmarks ARGUMENTS` in a new namespace."""
    # The first needs root, and the second a system that allows user namespaces.
    for unshare in (["unshare", "--net"], ["unshare", "--map-root-user", "--net"]):
        try:
            trial = subprocess.run([*unshare, *_SELF], capture_output=True, text=True)
        except FileNotFoundError:
            raise Unavailable("`unshare`, from Linux's util-linux, is not installed") from None
        if trial.returncode == 0:
            os.execvp("unshare", [*unshare, *_SELF, sys.executable, "-m", "benchmarks", *arguments])
    raise Unavailable(trial.stderr.strip().rpartition("\n")[2])


def _enter(command: list[str]) -> None:
    if not isolated():
        sys.exit("a new namespace has other interfaces than loopback")
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    if command:
        os.execv(command[0], command)


if __name__ == "__main__":
    _enter(sys.argv[1:])
