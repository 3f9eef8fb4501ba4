"""What the file system under a path can be trusted with."""

from dataclasses import dataclass
from pathlib import Path

import psutil

NETWORK = ("nfs", "cifs", "smb", "lustre", "gpfs", "ceph", "beegfs", "wekafs", "panfs", "9p", "afs", "fuse.")
LOCAL_FUSE = ("fuse.fuse-overlayfs", "fuse.mergerfs", "fuse.gocryptfs", "fuse.encfs")
LOCAL_LOCKS = {"nolock", "nolocks", "nobrl", "local_lock=all", "local_lock=flock", "local_lock=posix", "localflock"}


@dataclass(frozen=True)
class Mount:
    kind: str = ""
    options: tuple[str, ...] = ()

    @property
    def network(self) -> bool:
        """Whether other machines may see its files, while they share no memory with this one."""
        return self.kind.startswith(NETWORK) and self.kind not in LOCAL_FUSE

    @property
    def locks_hold(self) -> bool:
        """Whether everyone who sees a file sees its locks too."""
        return not self.network or not (self.kind.startswith("fuse.") or LOCAL_LOCKS.intersection(self.options))


def mount_of(path: Path) -> Mount:
    path = path.resolve()
    above = [each for each in psutil.disk_partitions(all=True) if path.is_relative_to(each.mountpoint)]
    nearest = max(reversed(above), key=lambda each: len(each.mountpoint), default=None)  # A later one hides an earlier.
    return Mount(nearest.fstype, tuple(nearest.opts.split(","))) if nearest else Mount()
