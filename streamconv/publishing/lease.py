"""One run at a time for each destination, on storage that has no lock that works across hosts.

The holder is whoever created the highest-numbered file in `lease/`. It rewrites that file every few seconds; a
rival that sees no change for long enough takes over with the next number. No clocks are compared.
"""

import json
import os
import threading
import time
from contextlib import suppress
from pathlib import Path

from streamconv.errors import RefusedError, UnfinishedError
from streamconv.publishing.outputs import WORK
from streamconv.storage.volumes import Volume

HEARTBEAT_SECONDS, EXPIRY_SECONDS = 2.0, 30.0
FOLDER = "lease"


class Lease:
    def __init__(self, volume: Volume, work: str, destination: str) -> None:
        self.volume, self.folder, self.destination = volume, f"{work}/{FOLDER}", destination
        self.token = os.urandom(8).hex()  # lease numbers are reused, so a number does not identify a holder
        self.released = threading.Event()
        self.heart = threading.Thread(target=self._send_heartbeats, daemon=True)

    def take(self) -> None:
        while True:
            held = self._numbers()
            if held and not self._is_dead(max(held)):
                continue
            self.number = max(held, default=-1) + 1
            if self.volume.claim(f"{self.folder}/{self.number}", self._signature(0)):
                if max(self._numbers(), default=None) == self.number:
                    break
                self.volume.remove(self.folder, [str(self.number)])
        self.volume.remove(self.folder, [str(number) for number in held])
        self.heart.start()

    def is_held(self) -> bool:
        return max(self._numbers(), default=None) == self.number and self._is_mine()

    def shows_in(self, folder: str) -> bool:
        """Whether `folder` is DST under another name, as through a second mount of the same storage."""
        with suppress(OSError):
            return self.token.encode() in Path(folder, WORK, FOLDER, str(self.number)).read_bytes()
        return False

    def confirm(self) -> None:
        if not self.is_held():
            raise UnfinishedError(
                f"Another run took over {self.destination} while this one was stalled. Let it finish."
            )

    def release(self) -> None:
        self.released.set()
        self.heart.join(1)
        if self._is_mine():
            self.volume.remove(self.folder.rpartition("/")[0], [f"{FOLDER}/{self.number}"])

    def _is_mine(self) -> bool:
        """Whether the lease file has this run's token, or is empty.

        It is empty in the middle of a heartbeat, and after one that found the disk full.
        """
        seen = self.volume.get(f"{self.folder}/{self.number}")
        return seen == b"" or self.token.encode() in (seen or b"")

    def _signature(self, beats: int) -> bytes:
        holder = {"host": os.uname().nodename, "machine": _machine(), "pid": os.getpid(), "token": self.token}
        return json.dumps(holder | {"beats": beats}).encode()

    def _numbers(self) -> list[int]:
        return [int(name) for name in self.volume.files(self.folder) if name.isdecimal()]

    def _send_heartbeats(self) -> None:
        beats = 0
        while not self.released.wait(HEARTBEAT_SECONDS):
            beats += 1
            with suppress(OSError):
                if self.is_held():
                    self.volume.put(f"{self.folder}/{self.number}", self._signature(beats))

    def _is_dead(self, number: int) -> bool:
        """Waits to see whether the holder of lease `number` has died.

        False if it released the lease meanwhile. Raises RefusedError if it is alive.
        """
        url, deadline = f"{self.folder}/{number}", time.monotonic() + EXPIRY_SECONDS
        first = None
        while time.monotonic() < deadline:
            if (seen := self.volume.get(url)) is None:
                return False
            with suppress(ValueError, KeyError, TypeError, OverflowError):  # caught in the middle of a heartbeat
                holder = json.loads(seen)
                if holder["machine"] == _machine() and not _is_running(holder["pid"]):
                    return True
                first = first or seen
                if seen != first:
                    raise RefusedError(
                        f"Another run is writing {self.destination} (process {holder['pid']} on {holder['host']}). "
                        "Wait for it, or stop it."
                    )
            time.sleep(0.1)
        return True


def _machine() -> str:
    """An id of this machine, equal for two processes only if a process id means the same to both."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    return os.uname().nodename


def _is_running(pid: int) -> bool:
    """Whether the process exists, and is no zombie."""
    import psutil

    with suppress(psutil.Error):  # /proc may hide the processes of other users
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    return bool(psutil.pid_exists(pid))
