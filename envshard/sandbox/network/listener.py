"""A program that listens inside a sandbox's network, and hands the socket out.

Only a process with one thread can enter a user namespace, so the shard cannot do it itself.
"""

import ctypes
import fcntl
import os
import socket
import sys

_NS_GET_USERNS = 0xB701


def main(pid: int, port: int) -> None:
    network = os.open(f"/proc/{pid}/ns/net", os.O_RDONLY)
    for namespace in (fcntl.ioctl(network, _NS_GET_USERNS), network):
        if ctypes.CDLL(None, use_errno=True).setns(namespace, 0):
            sys.exit(os.strerror(ctypes.get_errno()))
    listener = socket.create_server(("127.0.0.1", port))
    socket.send_fds(socket.socket(fileno=0), [b"!"], [listener.fileno()])


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
