"""The writer process: a long-lived second interpreter that shares the staging buffer, but not the trainer's GIL.

It imports neither torch nor the user's script, and `subprocess` starts it without copying the address space.
`WriterProcess` is the trainer's side of it, and `serve` is what the process runs.
"""

import logging
import mmap
import os
import pickle
import signal
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path
from typing import NamedTuple

from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.formats.file_layout import WriteItem, WrittenFile
from lightning_ckpt.formats.pipeline import write_files
from lightning_ckpt.formats.watermark import Progress, Watermark

# The program's arguments are the file descriptor of its connection, followed by the entries of its sys.path.
_PROGRAM = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(int(sys.argv[1]))"
# Terminals and schedulers send these to a whole job. The trainer handles them, and may still need its save.
_BLOCKED = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}
# Pickling the layouts of more tensors than this would hold the GIL for over a millisecond, and so prolong the stall.
_MANY_TENSORS = 4000

_connections: weakref.WeakSet[Connection] = weakref.WeakSet()


def _close_in_child() -> None:
    """Closes the connections in a forked child, so that a lingering DataLoader worker cannot keep the writer alive."""
    for connection in _connections:
        connection.close()


os.register_at_fork(after_in_child=_close_in_child)


class _Running(NamedTuple):
    """A writer process that has been started, and the trainer's end of the connection to it."""

    process: subprocess.Popen[bytes]
    connection: Connection


class _Request(NamedTuple):
    """Asks the writer process to write some files.

    The trainer sends the buffer's file descriptor next, and then every `Progress` update, or None if the snapshot
    fails.
    """

    items: list[WriteItem]
    threads: int


class WriterProcess:
    """Starts, uses and stops one rank's writer process. It handles one request at a time."""

    def __init__(self) -> None:
        self._running: _Running | None = None

    def start(self) -> None:
        """Starts the process unless it has been started. The training thread calls this ahead of the first save."""
        if self._running is None:
            self._running = _start()

    def write(self, descriptor: int, items: list[WriteItem], threads: int, watermark: Watermark) -> list[WrittenFile]:
        """Has the process run `write_files`, and blocks until the files are durable. It runs on a writer thread.

        It starts the process if none is running. An error in the process is raised here.

        Args:
            descriptor: The file descriptor of the shared staging buffer.
            items: The files to write from that buffer.
            threads: How many writes may be in flight at once.
            watermark: How far the buffer has been filled. Its changes are passed on to the process.
        """
        if sum(len(item.file_layout.offsets) for item in items) > _MANY_TENSORS:
            watermark.wait_for_end_of_stall()
        if self._running is not None and (code := self._running.process.poll()) is not None:
            logging.getLogger("lightning_ckpt").warning("lightning_ckpt: the idle writer %s. Restarting.", _fate(code))
            self._running = None
        running = self._running or _start()
        self._running = running
        process, connection = running
        try:
            connection.send(_Request(items, threads))
            send_handle(connection, descriptor, process.pid)
            # If the program has called socket.setdefaulttimeout, send_handle leaves the connection non-blocking.
            os.set_blocking(connection.fileno(), True)
            snapshot_error = _pass_on(watermark, connection)
            result: list[WrittenFile] | Exception = connection.recv()
        except (EOFError, OSError):
            if self._running is running:  # After a timeout, a later save may already have started a new process.
                self._running = None
            process.kill()
            raise CheckpointError(
                f"the writer process {_fate(process.wait())}. Earlier checkpoints are intact, and the next save starts "
                "a new one. If memory ran out, lower max_host_memory."
            ) from None
        if snapshot_error is not None:
            raise snapshot_error
        if isinstance(result, Exception):
            raise result
        return result

    def stop(self) -> None:
        """Kills the process, if there is one, and does not wait for it. A `write` that is in flight then fails.

        The training thread calls this when it releases the buffer, and the background thread when a write times out.
        """
        running, self._running = self._running, None
        if running is not None:
            running.process.kill()
            # Another thread reaps the process, because a process that hangs on a disk is slow to die.
            threading.Thread(target=running.process.wait, daemon=True).start()


def _pass_on(watermark: Watermark, connection: Connection) -> Exception | None:
    """Sends the watermark's changes until the snapshot is whole or has failed, and returns its error if it has."""
    changes = watermark.changes()
    while True:
        try:
            progress = next(changes, None)
        except Exception as error:
            connection.send(None)
            return error
        if progress is None:
            return None
        connection.send(progress)


def _start() -> _Running:
    ours, theirs = Pipe()
    _connections.update((ours, theirs))
    # The process inherits this mask, so these signals cannot end it even while it starts up.
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED)
    try:
        # The directory that holds this package comes last, in case sys.path no longer leads to it.
        search_path = [*map(str, sys.path), str(Path(__file__).parents[2])]
        process = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, str(theirs.fileno()), *search_path],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
        theirs.close()
    return _Running(process, ours)


def _fate(code: int) -> str:
    """Says how a process with this return code has ended, for use in a message."""
    if code < 0:
        return f"was killed by signal {-code} ({signal.strsignal(-code)})"
    return f"exited with code {code}"


def serve(descriptor: int) -> None:
    """Runs in the writer process, and handles requests from the connection with this descriptor until it closes.

    Each request gets a thread, and the main thread only listens. The process therefore ends with the trainer, even in
    the middle of a write.
    """
    connection, mapping, watermark = Connection(descriptor), _BufferMapping(), Watermark(is_stalling=True)
    try:
        while True:
            message: _Request | Progress | None = connection.recv()
            if isinstance(message, _Request):
                watermark = Watermark(is_stalling=True)
                arguments = connection, message, mapping, recv_handle(connection), watermark
                threading.Thread(target=_handle_request, args=arguments).start()
            elif message is None:
                watermark.fail(CheckpointError("the snapshot has failed."))
            else:
                watermark.advance(message.position, is_stalling=message.is_stalling)
    except (EOFError, OSError):
        os._exit(0)


class _BufferMapping:
    """The writer process's mapping of the staging buffer. It is reused, because a new mapping faults in every page.

    The trainer still decides how long the memory lasts, since it truncates a buffer that it gives up.
    """

    def __init__(self) -> None:
        self._view = memoryview(b"")
        self._status: os.stat_result | None = None

    def view_of(self, descriptor: int) -> memoryview:
        """Returns the bytes of the buffer that has this descriptor, and closes the descriptor."""
        try:
            status = os.fstat(descriptor)
            if self._status is None or not os.path.samestat(status, self._status) or status.st_size != len(self._view):
                # Drop the old mapping first, because the address space may have no room for two.
                self._view = memoryview(b"")
                self._view, self._status = memoryview(mmap.mmap(descriptor, 0)), status
            return self._view
        finally:
            os.close(descriptor)


def _handle_request(
    connection: Connection, request: _Request, mapping: _BufferMapping, descriptor: int, watermark: Watermark
) -> None:
    """Runs on a thread of the writer process. It writes the files, and sends back their checksums or the error."""
    result: object
    try:
        result = write_files(mapping.view_of(descriptor), request.items, request.threads, watermark)
    except BaseException as error:  # Without an answer, the trainer would wait until its timeout.
        result = _sendable(error)
    connection.send(result)


def _sendable(error: BaseException) -> Exception:
    """Returns the error if the trainer can unpickle and raise it, or else a `CheckpointError` that describes it."""
    with suppress(Exception):
        if isinstance(error, Exception) and str(pickle.loads(pickle.dumps(error))) == str(error):
            return error
    return CheckpointError(
        f"the writer process raised {type(error).__name__}: {error}. Earlier checkpoints are intact."
    )
