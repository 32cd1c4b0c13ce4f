"""The storage folder. Several servers may use it at once. Every method blocks.

FORMAT                      the version of this layout
owners/OWNER/               the namespace of one API key, or of callers with none
files/, jobs/, batches/     the namespace of format 1, whose records have no owner

A server of format 1 never looks in owners/, even in a request that began before FORMAT changed.
"""

from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path

from chitu.server.batches.namespace import Namespace
from chitu.server.batches.pauses import Pauses
from chitu.server.batches.records import FORMAT
from chitu.server.batches.shelf import StorageError, write_atomically


class Storage:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._owners = root / "owners"
        self.unowned = Namespace(root, None)
        self.pauses = Pauses()

    def of(self, owner: str) -> Namespace:
        return Namespace(self._owners / owner, owner)

    def namespaces(self) -> list[Namespace]:
        folders = self._owners.iterdir() if self._owners.exists() else ()
        return [self.unowned, *(self.of(each.name) for each in folders if each.is_dir())]

    def check_format(self) -> int | None:
        """The folder's format, if it has been made."""
        with self.explaining():
            try:
                found = (self._root / "FORMAT").read_bytes().strip()
            except FileNotFoundError:
                return None
        if found.isdigit() and 1 <= int(found) <= FORMAT:
            return int(found)
        name = f"storage format {int(found)}" if found.isdigit() else "an unknown storage format"
        raise StorageError(
            f"{self._root} has {name}, and this chitu knows formats up to {FORMAT}. "
            "Upgrade chitu, or set serve.storage_dir to another folder."
        )

    def prepare(self, owner: str) -> Namespace:
        """Comes before every new record, so that the folder's format covers it."""
        if self.check_format() != FORMAT:
            self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_atomically(self._root / "FORMAT", [b"%d\n" % FORMAT])
        for each in (self._owners, self._owners / owner):
            each.mkdir(mode=0o700, exist_ok=True)
        return self.of(owner)

    @contextmanager
    def explaining(self) -> Generator[None, None, None]:
        """Gives only the cause, since the error's path may name an owner."""
        try:
            yield
        except OSError as error:
            raise StorageError(
                f"Can't use {self._root} (serve.storage_dir): {error.strerror}."
            ) from None
