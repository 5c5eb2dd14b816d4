"""Ownership records: hidden files that list what kinfit wrote, and may therefore replace."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from isal import isal_zlib
from msgspec import Struct, field

from kinfit.errors import KinfitError
from kinfit.io.records import RecordFormat, load_optional_record, save_record

_READ_BLOCK_BYTES = 1 << 20


class FileChecksum(NamedTuple):
    size: int
    crc32: int


class OwnershipRecord(Struct):
    """``[size, crc32]`` by relative path. An empty list stands for no regular file.

    `input_digest` is None for a result of kinfit 0.1.0, and for one that has no input.
    """

    checksums: dict[str, list[int]] = field(name="files")
    input_digest: str | None = field(name="input_digest", default=None)


_OWNERSHIP_FORMAT = RecordFormat(schema=OwnershipRecord, hint="delete it", is_internal=True)


@dataclass
class OverwriteGuard:
    """Refuses, unless `overwrite`, to replace the result at `target` with that of another input."""

    target: Path
    record_path: Path
    overwrite: bool
    input_digest: str | None = None

    @classmethod
    def for_directory(cls, target: Path, kind: str, *, overwrite: bool) -> Self:
        return cls(target, target / get_record_name(kind), overwrite)

    @classmethod
    def for_file(cls, target: Path, *, overwrite: bool) -> Self:
        return cls(target, get_file_record_path(target.resolve()), overwrite)

    def register_input(self, input_digest: str) -> None:
        """Set the digest of the new result's input, and check it. Call it before computing."""
        self.input_digest = input_digest
        self.check_replaceable()

    def check_replaceable(self) -> None:
        """Raise KinfitError if a result of another input exists at `target`."""
        record = load_optional_record(self.record_path, _OWNERSHIP_FORMAT)
        if self.overwrite or record is None or record.input_digest in (None, self.input_digest):
            return
        if self.target.is_file() or any((self.target / name).exists() for name in record.checksums):
            raise KinfitError(
                f"{self.target} has the result of another input; choose another output, or pass "
                "--overwrite to replace it."
            )


def get_record_name(kind: str) -> str:
    """Return the file name of the ownership record inside a result directory of this `kind`."""
    return f".kinfit-{kind}.json"


def get_file_record_path(file: Path) -> Path:
    """Return the path of the ownership record of a single output `file`."""
    return file.with_name(f".{file.name}.kinfit.json")


def read_checksums(record_path: Path) -> dict[str, FileChecksum]:
    """Return the recorded checksums by relative path.

    A record that is missing or damaged, or that has a path outside its directory, lists nothing.
    """
    record = load_optional_record(record_path, _OWNERSHIP_FORMAT)
    if record is None or any(
        Path(name).anchor or ".." in Path(name).parts for name in record.checksums
    ):
        return {}
    return {
        name: FileChecksum(*values)
        for name, values in record.checksums.items()
        if len(values) == len(FileChecksum._fields)
    }


def write_checksums(record_path: Path, files: dict[str, Path], input_digest: str | None) -> None:
    """Record the checksum of every path in `files` under its key."""
    checksums = {name: list(compute_checksum(path) or ()) for name, path in files.items()}
    save_record(record_path, _OWNERSHIP_FORMAT, OwnershipRecord(checksums, input_digest))


def is_recorded_file(file: Path) -> bool:
    """Return whether the single output `file` has a checksum that its record lists."""
    return compute_checksum(file) in read_checksums(get_file_record_path(file)).values()


def compute_checksum(path: Path) -> FileChecksum | None:
    """Return the size and CRC-32 of a regular file, or None for any other `path`."""
    if path.is_symlink() or not path.is_file():
        return None
    crc32 = 0
    with path.open("rb") as file:
        while block := file.read(_READ_BLOCK_BYTES):
            crc32 = isal_zlib.crc32(block, crc32)
        return FileChecksum(file.tell(), crc32)
