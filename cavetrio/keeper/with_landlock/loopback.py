"""What stands in for a private loopback where there are no namespaces."""

from __future__ import annotations

import os
from contextlib import suppress

from ...linux.processes import Descriptor
from .scratch import remove_tree


def unused_address() -> str:
    """One of eight million on the host's loopback, far from those that hosts use."""
    second, third, fourth = os.urandom(3)
    return f"127.{second % 128 + 64}.{third}.{fourth}"


class Loopback:
    """The address that an environment's servers listen on, and the socket files that they have made.

    The cells of one environment have different keepers. So once it is shared, both are written in `folder`,
    which no worker can reach.
    """

    def __init__(self, folder: str, *, is_shared: bool) -> None:
        self._folder = folder
        self._is_shared = is_shared
        self._files: dict[str, int] = {}  # each is held, so that no other file gets its number
        self.address = os.readlink(folder + "/address") if is_shared else unused_address()

    @property
    def spare_address(self) -> str:
        """For a second socket on one port. No client is sent there."""
        return "127.63." + self.address.split(".", 2)[2]

    def share(self) -> None:
        if not self._is_shared:
            remove_tree(self._folder)  # an earlier try may have run out of room
            os.mkdir(self._folder, 0o700)
            os.symlink(self.address, self._folder + "/address")
            for name, file in self._files.items():
                self._publish(name, file)
            self._is_shared = True

    def renew(self) -> None:
        """Take a new address, so that the last call's closed connections hold no port against the next."""
        self.address = unused_address()
        if self._is_shared:
            self._is_shared = False
            remove_tree(self._folder)

    def add_file(self, file: int) -> None:
        """Keep a socket file that this cell has made."""
        self._files[name := _name_of(file)] = held = os.dup(file)
        if self._is_shared:
            self._publish(name, held)

    def _publish(self, name: str, file: int) -> None:
        # The link leads to the file only for as long as this keeper holds it.
        with suppress(FileNotFoundError):
            os.unlink(f"{self._folder}/{name}")
        os.symlink(f"/proc/{os.getpid()}/fd/{file}", f"{self._folder}/{name}")

    def has_file(self, file: int) -> bool:
        """Whether a cell of this environment has made that socket file."""
        if (name := _name_of(file)) in self._files or not self._is_shared:
            return name in self._files
        try:
            with Descriptor(f"{self._folder}/{name}") as published:
                return _name_of(published) == name
        except OSError:
            return False

    def forget_files(self, *, deleted_only: bool = False) -> int:
        """Let go of this cell's socket files. Returns how many it still holds."""
        for name, file in list(self._files.items()):
            if not (deleted_only and os.fstat(file).st_nlink):
                if self._is_shared:
                    with suppress(FileNotFoundError):
                        os.unlink(f"{self._folder}/{name}")
                os.close(self._files.pop(name))
        return len(self._files)


def _name_of(file: int) -> str:
    status = os.fstat(file)
    return f"{status.st_dev}-{status.st_ino}"
