"""Zip archives, read within the limits."""

import zipfile
import zlib
from pathlib import Path

from rnnstream.common.limits import LARGEST_FILE, LARGEST_TEXT, check_limit

DAMAGED = (OSError, RuntimeError, EOFError, zipfile.BadZipFile, zlib.error)


def member_names(path: Path) -> list[str]:
    """Empty unless it is an archive."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.namelist()
    except DAMAGED:
        return []


def read_members(path: Path, *names: str) -> dict[str, bytes]:
    """One that is absent is empty."""
    try:
        with zipfile.ZipFile(path) as archive:
            present = [member for member in archive.infolist() if member.filename in names]
            for member in present:
                limit = LARGEST_TEXT if member.filename.endswith("json") else LARGEST_FILE
                check_limit(f"The size of {member.filename}", member.file_size, limit)
            return dict.fromkeys(names, b"") | {member.filename: archive.read(member) for member in present}
    except DAMAGED as error:
        raise ValueError(f"It is not a whole archive: {error}") from None
