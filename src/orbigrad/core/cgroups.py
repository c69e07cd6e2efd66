"""The memory limits that Linux control groups put on this process."""

import contextlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_LIMIT_FILES = "memory.max", "memory.high", "memory.limit_in_bytes"


def read_memory_limits(root: Path = Path("/")) -> list[int]:
    """Return the limits in bytes of this process's cgroup and its ancestors, for v1 and v2."""
    contents = (
        _read_text(directory / name).strip()
        for directory in _find_cgroup_directories(root)
        for name in _LIMIT_FILES
    )
    return [int(content) for content in contents if content.isdecimal()]


def _find_cgroup_directories(root: Path) -> Iterator[Path]:
    mounts = _find_mounts(root)
    for line in _read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        group = PurePosixPath(name)
        for mount_root, mount_point in mounts["cgroup" if controllers else "cgroup2"]:
            for ancestor in (group, *group.parents):
                if ancestor.is_relative_to(mount_root):
                    yield root / mount_point.lstrip("/") / ancestor.relative_to(mount_root)


def _find_mounts(root: Path) -> dict[str, set[tuple[str, str]]]:
    """Return the pairs of mounted cgroup and mount point, by file system type."""
    mounts = {"cgroup": {("/", "/sys/fs/cgroup/memory")}, "cgroup2": {("/", "/sys/fs/cgroup")}}
    for line in _read_text(root / "proc/self/mountinfo").splitlines():
        fields = line.split()
        if (file_system := fields[fields.index("-") + 1]) in mounts:
            mounts[file_system].add((fields[3], fields[4]))
    return mounts


def _read_text(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text(errors="surrogateescape")
    return ""
