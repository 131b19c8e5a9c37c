"""Output folders: one command at a time, and nobody else's file is ever replaced or deleted.

    with claim(out, "config.yaml", "results.csv") as folder:
        write_text(out / "results.csv", ...)

`claim` locks `out`, and refuses at once if one of the named files is there and is not ours. Until
the block ends, every `files.atomic_write` below `out`, in any thread of this process, is checked
in the same way and recorded, whether it was named or not. So write through `files`, and delete
through `folder.remove`. A block that fails before its first write leaves the folder as it was.

A file is ours if `out/.yolov8_uq/files` lists its name with a digest of its contents. A copied or
moved folder therefore stays ours, and a file that somebody has edited or replaced does not.

Claims nest: a thread may claim its own folder again, any process may claim a subfolder, and the
innermost claim keeps the record. Under torchrun only the main rank claims; the others may write
into a study's `store/`, which needs no record, after a barrier.
"""

import logging
import os
import re
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import quote, unquote

from filelock import FileLock, SoftFileLease, Timeout

from yolov8_uq.errors import InputError, require
from yolov8_uq.files import check_folder, file_digest, guards, head
from yolov8_uq.old_folders import old_files

log = logging.getLogger(__name__)

STATE = ".yolov8_uq"
"""The subfolder for the record and the lock, and for whatever a command needs to resume."""
LEASE_SECONDS = 20.0
"""A holder on another machine counts as dead after it has shown no sign of life for this long."""

_STORE = re.compile(r"store/[0-9a-f]{16}/")


class Record:
    """Which files in the folder `path` are ours. Names are relative, with forward slashes."""

    def __init__(self, path: Path) -> None:
        self.path, self._file = path, path / STATE / "files"
        self._digests: dict[str, set[str]] = defaultdict(set)
        self._unsaved: list[str] = []
        if self._file.exists():
            lines = self._file.read_text().splitlines()
        else:
            lines = self._unsaved = [_line(n, file_digest(path / n)) for n in old_files(path)]
        for digest, _, name in (line.partition(" ") for line in lines if " " in line):
            self._digests[unquote(name, errors="surrogateescape")].add(digest)

    def owns(self, name: str) -> bool:
        """Whether a file of this name is there, as we wrote it."""
        file = self.path / name
        if not file.is_file():
            return False
        # People carry a checkpoint to another folder by itself, to resume there.
        if _STORE.match(name) or (name == "last.pt" and b"yolov8_uq.checkpoint" in head(file)):
            return True
        return name in self._digests and file_digest(file) in self._digests[name]

    def names(self) -> list[str]:
        """Every name that has been written here. The file may be gone, or no longer ours."""
        return list(self._digests)


class OutputFolder(Record):
    """A claimed folder."""

    def __init__(self, path: Path, lease: SoftFileLease) -> None:
        super().__init__(path)
        self.thread = threading.current_thread()
        self.written: set[str] = set()
        """The names that have been written under this claim."""
        self._lease, self._appending = lease, threading.Lock()

    def check(self, names: Iterable[str]) -> None:
        """Refuse if writing one of `names` would replace somebody else's file."""
        for name in names:
            file = self.path / name
            check_folder(file.parent)
            if os.path.lexists(file) and not self.owns(name):
                cause = "has changed since it was" if name in self._digests else "was not"
                raise InputError(
                    f"{file}: {cause} written by yolov8_uq, and would be replaced; "
                    "move it, or choose another out"
                )

    def remove(self, names: Iterable[str]) -> None:
        """Delete those of `names` that are ours, and the subfolders that this leaves empty."""
        self.require_lock()
        for name in filter(self.owns, names):
            (self.path / name).unlink()
            with suppress(OSError):
                for parent in Path(name).parents[:-1]:
                    (self.path / parent).rmdir()

    def require_lock(self) -> None:
        """Where there is no `flock`, a process that was suspended can find its folder taken."""
        require(self._lease.is_lock_held_by_us, f"{self.path}: another process has taken over")

    def admit(self, name: str, contents: Path) -> None:
        """Record `contents` before it becomes `name`, so that a crash in between does no harm."""
        self.require_lock()
        self.check([name])
        self.written.add(name)
        if _STORE.match(name):
            return
        digest = file_digest(contents)
        if digest in self._digests.get(name, ()) and not self._unsaved:
            return
        with self._appending, self._file.open("a") as record:
            # The line break comes first, so that it also ends a line that a crash cut short.
            record.writelines(f"\n{line}" for line in [*self._unsaved, _line(name, digest)])
            self._unsaved = []
            self._digests[name].add(digest)
            record.flush()
            os.fsync(record.fileno())


_claimed: dict[Path, OutputFolder] = {}


@contextmanager
def claim(path: Path, *names: str) -> Iterator[OutputFolder]:
    """Lock and guard the folder `path`. `names` are the files that the command will write."""
    check_folder(path)
    key = path.resolve()
    with ExitStack() as stack:
        folder = _claimed.get(key)
        if folder is None or folder.thread is not threading.current_thread():
            folder = OutputFolder(path, stack.enter_context(_locked(path)))
            _claimed[key], guards[key] = folder, folder.admit
            stack.callback(_claimed.pop, key)
            stack.callback(guards.pop, key)
        folder.check(names)
        yield folder


@contextmanager
def _locked(path: Path) -> Iterator[SoftFileLease]:
    """Two locks: `flock` answers at once and ends with its process, but on a shared file system
    it may be missing or hold for one machine only. A lease, which a thread renews, works anywhere.
    """
    state, native = path / STATE, path / ".lock"
    with ExitStack() as stack:
        for folder in reversed([state, *state.parents]):
            if not folder.exists():
                folder.mkdir(exist_ok=True)
                stack.callback(_tidy, folder)
        lease = SoftFileLease(
            state / "lease",
            lease_duration=LEASE_SECONDS,
            heartbeat_interval=LEASE_SECONDS / 10,
            thread_local=False,
        )
        is_new = not native.exists()
        try:
            stack.enter_context(FileLock(native, blocking=False, fallback_to_soft=False))
        except Timeout:
            raise _busy(path) from None
        except OSError:
            log.debug("%s has no flock", path)
        if is_new:
            stack.callback(_tidy, native)
        try:
            with suppress(Timeout):
                lease.acquire(timeout=LEASE_SECONDS / 10)
            if not lease.is_locked:
                log.info("%s is locked; waiting to see whether that process still runs", path)
                lease.acquire(timeout=LEASE_SECONDS * 1.2)
        except Timeout:
            raise _busy(path) from None
        stack.callback(lease.release)
        yield lease


def _busy(path: Path) -> InputError:
    return InputError(f"{path}: another process is writing here; wait, or choose another out")


def _tidy(path: Path) -> None:
    """Remove a lock file, or a folder if it is empty."""
    with suppress(OSError):
        path.rmdir() if path.is_dir() else path.unlink()


def _line(name: str, digest: str) -> str:
    return f"{digest} {quote(name, errors='surrogateescape')}"
