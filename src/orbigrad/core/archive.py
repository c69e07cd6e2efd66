"""Versioned archives of arrays: NumPy's .npz with a JSON header, checksums and no pickle."""

import io
import json
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from orbigrad.core.files import open_atomic

_HEADER_KEY = "header"
_PARSE_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    KeyError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
)
_END_RECORD_SIGNATURE = b"PK\x05\x06"
_MAX_END_RECORD_BYTES = 22 + 0xFFFF
_MAX_ENTRY_COUNT = 0xFFFF  # the end record's 16-bit field saturates here


class Archive(NamedTuple):
    version: int
    metadata: dict[str, Any]
    arrays: dict[str, np.ndarray]


class ArchiveFormat(NamedTuple):
    """A kind of archive, with the version that is written and the highest one that is read."""

    kind: str
    version: int

    def write(self, path: Path, metadata: Mapping[str, Any], arrays: Mapping[str, Any]) -> None:
        header = json.dumps({"orbigrad": self.kind, "version": self.version, "about": metadata})
        with open_atomic(path) as file:
            np.savez(file, **{_HEADER_KEY: np.array(header), **arrays})

    def read(self, path: Path) -> Archive:
        """Read the archive, and raise `ValueError` if it is damaged or of another format."""
        if path.is_dir():
            raise ValueError(f"{path} is a directory. Specify a {self.kind} file.")
        with path.open("rb") as file:
            try:
                arrays = _read_verified_arrays(file)
                header = json.loads(arrays.pop(_HEADER_KEY).item())
                kind, version, metadata = header["orbigrad"], header["version"], header["about"]
            except _PARSE_ERRORS:
                raise ValueError(
                    f"{path} is damaged, cut off, or no orbigrad {self.kind}. "
                    "Restore it from a backup, or specify another file."
                ) from None
        if kind != self.kind:
            raise ValueError(f"{path} is a {kind}, not a {self.kind}. Specify another file.")
        if version > self.version:
            raise ValueError(
                f"{path} has format version {version}, and this orbigrad reads up to "
                f"{self.version}. Upgrade orbigrad."
            )
        return Archive(version, metadata, arrays)


def _read_verified_arrays(file: IO[bytes]) -> dict[str, np.ndarray]:
    """Read all entries, with two checks that `np.load` omits."""
    with zipfile.ZipFile(file) as archive:
        entries = archive.infolist()
        # The central directory has no checksum. A corrupt length in it hides later entries.
        if min(len(entries), _MAX_ENTRY_COUNT) != _read_entry_count(file):
            raise zipfile.BadZipFile("The central directory is incomplete.")
        # zipfile verifies a CRC only at the end of an entry, so read it whole before parsing it.
        return {
            entry.filename.removesuffix(".npy"): np.lib.format.read_array(
                io.BytesIO(archive.read(entry)), allow_pickle=False
            )
            for entry in entries
        }


def _read_entry_count(file: IO[bytes]) -> int:
    """Return the entry count in the ZIP end record, which zipfile ignores."""
    file.seek(max(0, file.seek(0, io.SEEK_END) - _MAX_END_RECORD_BYTES))
    tail = file.read()
    offset = tail.rindex(_END_RECORD_SIGNATURE) + 10
    return int.from_bytes(tail[offset : offset + 2], "little")
