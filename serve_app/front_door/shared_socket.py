"""One listening socket for all the ingresses on a host.

The command holds it, so that connections wait while a dead ingress is replaced. Each ingress gets
a copy and accepts when it has time to, so a frozen one takes no new connection.
"""

import contextlib
import os
import secrets
import socket
import struct
import threading

BACKLOG = 4096
_CREDENTIALS = struct.Struct("iII")  # pid, uid and gid


def share(listening: socket.socket) -> str:
    """Hand out copies for as long as this process lives. Returns the name to `fetch` one by."""
    source, handing = f"stillup-{secrets.token_hex(16)}", socket.socket(socket.AF_UNIX)
    handing.bind(_address(source))
    handing.listen()
    threading.Thread(target=_hand_out, args=(handing, listening), daemon=True).start()
    return source


def fetch(source: str) -> socket.socket:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(_address(source))
        _, [descriptor], _, _ = socket.recv_fds(connection, 1, 1)
    return socket.socket(fileno=descriptor)


def _hand_out(handing: socket.socket, listening: socket.socket) -> None:
    while True:
        with contextlib.suppress(OSError), handing.accept()[0] as connection:
            peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            if _CREDENTIALS.unpack(peer)[1] == os.getuid():  # Any user can connect to the name.
                socket.send_fds(connection, [b"."], [listening.fileno()])


def _address(source: str) -> str:
    return f"\0{source}"  # Such a name is no file, so SIGKILL leaves nothing behind.
