"""Atomic writes, and the detection of damaged archives."""

import os
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from orbigrad.core.archive import ArchiveFormat
from orbigrad.core.files import open_atomic

STORED = Path(__file__).parent / "stored"
BLOCKED_WRITER = """
import pathlib, sys
from orbigrad.core.files import open_atomic
with open_atomic(pathlib.Path(sys.argv[1])) as file:
    file.write(b"child")
    print(flush=True)
    sys.stdin.read()
"""


def write_atomic(path, content=b"new"):
    with open_atomic(path) as file:
        file.write(content)


def start_blocked_writer(path):
    command = [sys.executable, "-c", BLOCKED_WRITER, path]
    writer = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert writer.stdout.readline() == b"\n"
    return writer


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666, 0o755], ids=oct)
def test_mode_and_symbolic_link_are_kept(tmp_path, mode):
    target, link = tmp_path / "target", tmp_path / "link"
    target.write_bytes(b"old")
    target.chmod(mode)
    link.symlink_to(target.name)
    with open_atomic(link) as file:
        assert stat.S_IMODE(os.fstat(file.fileno()).st_mode) == mode
        file.write(b"new")
    assert (target.read_bytes(), stat.S_IMODE(target.stat().st_mode)) == (b"new", mode)
    assert link.is_symlink()
    assert set(tmp_path.iterdir()) == {target, link}


def test_new_file_follows_the_umask(tmp_path):
    write_atomic(tmp_path / "actual")
    (tmp_path / "expected").touch()
    assert (tmp_path / "actual").stat().st_mode == (tmp_path / "expected").stat().st_mode


def test_fifo_is_written_to(tmp_path):
    os.mkfifo(path := tmp_path / "fifo")
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_atomic(path)
        assert reader.read() == b"new"
    assert path.is_fifo()


def test_terminal_device_is_written_to():
    controller, terminal = os.openpty()
    with open(controller, "rb", buffering=0) as reader, open(terminal, "wb"):
        write_atomic(Path(os.ttyname(terminal)))
        assert reader.read(3) == b"new"


def test_redirected_descriptor_is_appended_to(tmp_path):
    path, link = tmp_path / "log", tmp_path / "stdout"
    with path.open("wb", buffering=0) as log:
        link.symlink_to(f"/dev/fd/{log.fileno()}")
        log.write(b"before ")
        write_atomic(link)
        log.write(b" after")
    assert path.read_bytes() == b"before new after"


def test_symbolic_link_loop_is_rejected(tmp_path):
    (path := tmp_path / "loop").symlink_to("loop")
    with pytest.raises(ValueError, match="loop"):
        write_atomic(path)


def test_only_partial_files_of_dead_writers_are_removed(tmp_path):
    path = tmp_path / "run[1].npz"
    with start_blocked_writer(path) as live, start_blocked_writer(path) as killed:
        killed.kill()
        killed.wait()
        # Version 0.4.0 named its partial files by PID alone.
        (tmp_path / f".{path.name}.{killed.pid}.partial").touch()
        kept = {tmp_path / f".{path.name}.{live.pid}.partial", tmp_path / ".notes.1.partial"}
        for kept_path in kept:
            kept_path.touch()
        write_atomic(path)
        assert not list(tmp_path.glob(f"*.{killed.pid}[.-]*"))
    assert (live.returncode, path.read_bytes()) == (0, b"child")
    assert set(tmp_path.iterdir()) == {path, *kept}


def check_bit_flips(source, kind, bit_indices, path):
    """Assert that each flip is rejected or changes nothing that is read."""
    archive_format, content = ArchiveFormat(kind, 99), source.read_bytes()
    expected = archive_format.read(source)
    for bit_index in bit_indices:
        damaged = bytearray(content)
        damaged[bit_index // 8] ^= 1 << bit_index % 8
        path.write_bytes(damaged)
        try:
            actual = archive_format.read(path)
        except ValueError as error:
            message = str(error)
        else:
            np.testing.assert_equal(tuple(actual), tuple(expected))
            continue
        assert "is damaged" in message


def test_every_bit_flip_in_a_small_archive_is_harmless(tmp_path):
    source = tmp_path / "source"
    ArchiveFormat("model", 1).write(source, {}, {"a": np.arange(3.0), "b": np.ones(1)})
    check_bit_flips(source, "model", range(8 * source.stat().st_size), tmp_path / "damaged")


def test_bit_flip_in_the_shape_of_a_large_array_is_detected(tmp_path):
    source = tmp_path / "source"
    ArchiveFormat("model", 1).write(source, {}, {"a": np.arange(30_000.0)})
    first_bit = 8 * source.read_bytes().index(b"30000")
    check_bit_flips(source, "model", range(first_bit, first_bit + 40), tmp_path / "damaged")


def test_one_bit_flip_in_each_byte_of_a_stored_model_is_harmless(tmp_path, rng):
    source = STORED / "model-1-classification.npz"
    size = source.stat().st_size
    bit_indices = 8 * np.arange(size) + rng.integers(8, size=size)
    check_bit_flips(source, "model", bit_indices.tolist(), tmp_path / "damaged")
