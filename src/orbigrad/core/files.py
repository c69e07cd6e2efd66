"""Atomic file replacement, and locks that a killed process does not leave held."""

import contextlib
import io
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO

lazy import filelock
lazy import psutil

_MAX_SYMLINK_DEPTH = 40


@contextlib.contextmanager
def hold_lock(lock_path: Path) -> Iterator[None]:
    """Hold an exclusive lock, and delete `lock_path` on release.

    Raises:
        TimeoutError: If another thread or process holds the lock.
        OSError: If `lock_path` cannot be created or locked.
    """
    with filelock.FileLock(lock_path, timeout=0):
        try:
            yield
        finally:
            # Unlinking before the release is safe: filelock rejects a lock on an unlinked inode.
            with contextlib.suppress(OSError):
                lock_path.unlink()


def is_stream(path: Path) -> bool:
    """Return whether `path` is a FIFO, a character device or a descriptor such as /dev/stdout."""
    return path.is_fifo() or path.is_char_device() or _find_descriptor(path) is not None


def require_writable(path: Path) -> None:
    """Raise `ValueError` or `PermissionError` if `open_atomic` cannot write `path`."""
    if is_stream(path):
        return
    if path.is_dir():
        raise ValueError(f"{path} is a directory. Specify a file.")
    if path.exists():
        if not path.is_file():
            raise ValueError(f"{path} is a block device or a socket. Specify a regular file.")
        # A rename ignores the mode of the file that it replaces, and os.access does so for root.
        if not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):
            raise PermissionError(f"{path} is read-only. Change its mode, or specify another file.")
    elif path.resolve().is_symlink():
        raise ValueError(f"{path} is a symbolic link loop. Specify another file.")
    directory = next(parent for parent in path.resolve().parents if parent.exists())
    if not (directory.is_dir() and os.access(directory, os.W_OK)):
        raise PermissionError(f"{path} cannot be written: {directory} is not a writable directory.")


def open_atomic(path: Path) -> contextlib.AbstractContextManager[IO[bytes]]:
    """Open a binary file whose content reaches `path` only if the `with` block succeeds.

    A regular file is replaced, and keeps its mode, owner and extended attributes. A symbolic link
    is followed. A stream is written to.
    """
    require_writable(path)
    return _open_buffered_stream(path) if is_stream(path) else _open_replacement(path.resolve())


def remove_stale_partials(path: Path) -> None:
    """Delete the temporary files that killed writers of `path` left, and none of a live writer."""
    path = path.resolve()
    pattern = re.compile(rf"(\.{re.escape(path.name)}\.(\d{{1,9}})(-\w+)?\.partial)(\.lock)?")
    for sibling in path.parent.glob(".*.partial*"):
        if match := pattern.fullmatch(sibling.name):
            partial_name, pid, token, _ = match.groups()
            # Version 0.4.0 took no lock and had no token, so only its PID shows that it is alive.
            if token is None and psutil.pid_exists(int(pid)):
                continue
            with contextlib.suppress(OSError), hold_lock(path.with_name(f"{partial_name}.lock")):
                path.with_name(partial_name).unlink(missing_ok=True)


@contextlib.contextmanager
def _open_replacement(path: Path) -> Iterator[IO[bytes]]:
    path.parent.mkdir(parents=True, exist_ok=True)
    remove_stale_partials(path)
    partial_path = path.with_name(f".{path.name}.{os.getpid()}-{secrets.token_hex(4)}.partial")
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # without lock support, nothing is deleted as stale
            stack.enter_context(hold_lock(Path(f"{partial_path}.lock")))
        stack.callback(partial_path.unlink, missing_ok=True)
        is_replacement = path.exists()
        partial_path.touch(0o600 if is_replacement else 0o666, exist_ok=False)
        with partial_path.open("wb") as file:
            if is_replacement:
                _copy_permissions(path, partial_path)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial_path.replace(path)


def _copy_permissions(source: Path, destination: Path) -> None:
    source_stat = source.stat()
    if os.name == "posix":
        # Separate calls, because an unprivileged process may change only the group.
        for uid, gid in ((-1, source_stat.st_gid), (source_stat.st_uid, -1)):
            with contextlib.suppress(OSError):
                os.chown(destination, uid, gid)
    with contextlib.suppress(OSError):  # FAT and some network file systems have no modes
        shutil.copystat(source, destination)


@contextlib.contextmanager
def _open_buffered_stream(path: Path) -> Iterator[IO[bytes]]:
    yield (buffer := io.BytesIO())
    descriptor = _find_descriptor(path)
    # Reopening a descriptor's path would truncate the file that the shell redirected it to.
    with open(path if descriptor is None else os.dup(descriptor), "wb") as stream:
        stream.write(buffer.getbuffer())


def _find_descriptor(path: Path) -> int | None:
    """Return N if `path` is /dev/fd/N or a symbolic link to it."""
    for _ in range(_MAX_SYMLINK_DEPTH):
        if path.name.isdecimal() and path.parent.resolve() == Path("/dev/fd").resolve():
            return int(path.name)
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None
