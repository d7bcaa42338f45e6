"""A long-lived writer in a fresh interpreter, which shares the snapshot's memory but not the trainer's GIL.

It imports neither torch nor the user's script, and `subprocess` starts it without copying the address space.
"""

import logging
import mmap
import os
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Sequence
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path

from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.formats.file_layout import WriteItem, write_files

_PROGRAM = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(int(sys.argv[1]))"
# Terminals and schedulers send these to a whole job. The trainer handles them, and may still need its save.
_BLOCKED = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}

_connections: weakref.WeakSet[Connection] = weakref.WeakSet()


def _close_in_child() -> None:
    """A DataLoader worker that outlived the trainer would keep the writer alive."""
    for connection in _connections:
        connection.close()


os.register_at_fork(after_in_child=_close_in_child)


class WriterProcess:
    def __init__(self) -> None:
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None

    def start(self) -> None:
        self._running = self._running or _start()

    def write(self, descriptor: int, orders: list[WriteItem], threads: int) -> list[Sequence[int]]:
        """Have the files written from the memory behind this descriptor. Starts the process if none is running."""
        if self._running is not None and (code := self._running[0].poll()) is not None:
            logging.getLogger("lightning_ckpt").warning("lightning_ckpt: the idle writer %s. Restarting.", _fate(code))
            self._running = None
        process, connection = self._running = self._running or _start()
        try:
            connection.send((orders, threads))
            send_handle(connection, descriptor, process.pid)
            os.set_blocking(connection.fileno(), True)  # which that undoes after socket.setdefaulttimeout
            result: list[Sequence[int]] | Exception = connection.recv()
        except (EOFError, OSError):
            self._running = None
            process.kill()
            raise CheckpointError(
                f"the writer process {_fate(process.wait())}. Earlier checkpoints are intact, and the next save starts "
                "a new one. If memory ran out, lower max_host_memory."
            ) from None
        if isinstance(result, Exception):
            raise result
        return result

    def stop(self) -> None:
        running, self._running = self._running, None
        if running is not None:
            running[0].kill()
            threading.Thread(target=running[0].wait, daemon=True).start()  # one that hangs on a disk dies late


def _start() -> tuple[subprocess.Popen[bytes], Connection]:
    ours, theirs = Pipe()
    _connections.update((ours, theirs))
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED)  # inherited, so there is no unguarded first moment
    try:
        process = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, str(theirs.fileno()), *map(str, sys.path), str(Path(__file__).parents[2])],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        theirs.close()
    return process, ours


def _fate(code: int) -> str:
    return f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"


def serve(descriptor: int) -> None:
    """The main thread only listens, so that the process ends with its parent even in the middle of a write."""
    connection = Connection(descriptor)
    try:
        while True:
            orders, threads = connection.recv()
            threading.Thread(target=_carry_out, args=(connection, orders, threads, recv_handle(connection))).start()
    except (EOFError, OSError):
        os._exit(0)


def _carry_out(connection: Connection, orders: list[WriteItem], threads: int, descriptor: int) -> None:
    result: object
    try:
        with open(descriptor, "r+b", buffering=0):
            view = memoryview(mmap.mmap(descriptor, 0))
        result = write_files(view, orders, threads)
        del view  # unmaps it, so that only the parent decides how long the memory lasts
    except Exception as error:
        result = error
    connection.send(result)
