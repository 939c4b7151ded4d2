"""The export file: a list of thread ids, and then each thread's parcel. docs/moving.md describes the format."""

import os
import struct
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import ormsgpack
import zstandard

from delta_savers.codec.values import Codec
from delta_savers.lifecycle.parcel import Parcel
from delta_savers.model.errors import InputError, SettingError
from delta_savers.model.rows import Blob

File = str | os.PathLike[str] | IO[bytes]

_FAMILY = b"delta-savers threads "
_FIRST_LINE = _FAMILY + b"1\n"
_BLOCK_TYPE = "zstd"
_SIZE_AND_SUM = struct.Struct(">QI")
_SUM = struct.Struct(">I")


@contextmanager
def writing(file: File) -> Iterator[IO[bytes]]:
    """A path gets the whole file or stays as it was. Only its owner can read the new file."""
    if not isinstance(file, str | os.PathLike):
        yield file
        return
    path = Path(file).resolve()
    if not path.parent.is_dir():
        raise SettingError(f"The directory {path.parent} does not exist")
    if path.exists() and not _may_replace(path):
        raise SettingError(f"{path} exists and is not an export file, so it was left as it is")
    descriptor, temporary = tempfile.mkstemp(".partial", f".{path.name[:40]}.", path.parent)
    try:
        with open(descriptor, "wb") as stream:
            yield stream
            stream.flush()
            os.fsync(descriptor)
        os.replace(temporary, path)
    except BaseException:
        os.unlink(temporary)
        raise


def _may_replace(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        return stream.read(len(_FAMILY)) in (b"", _FAMILY)


@contextmanager
def reading(file: File) -> Iterator[IO[bytes]]:
    if isinstance(file, str | os.PathLike):
        with open(file, "rb") as stream:
            yield stream
    else:
        yield file


def check_first_line(stream: IO[bytes]) -> None:
    line = stream.readline(2 * len(_FIRST_LINE))
    if not line.startswith(_FAMILY) or not line.endswith(b"\n"):
        raise InputError("The file is not an export of threads")
    if line != _FIRST_LINE:
        found = line.removeprefix(_FAMILY).decode(errors="replace").strip()
        raise InputError(f"The file is in format {found!r}; this release reads format 1. Upgrade it.")


class FileWriter:
    """Each of `thread_ids` must be followed by its parcel, in order."""

    def __init__(self, stream: IO[bytes], codec: Codec, thread_ids: Sequence[str]) -> None:
        self._stream, self._codec = stream, codec
        self._compressor = zstandard.ZstdCompressor()
        stream.write(_FIRST_LINE)
        self._block(thread_ids)

    def add(self, parcel: Parcel) -> None:
        self._block(tuple(parcel))

    def _block(self, contents: Any) -> None:
        compressed = Blob(_BLOCK_TYPE, self._compressor.compress(ormsgpack.packb(contents)))
        data = ormsgpack.packb(tuple(self._codec.encrypt(compressed)))
        header = _SIZE_AND_SUM.pack(len(data), zlib.crc32(data))
        self._stream.write(header + _SUM.pack(zlib.crc32(header)))
        self._stream.write(data)


class FileReader:
    def __init__(self, stream: IO[bytes], codec: Codec) -> None:
        self._stream, self._codec = stream, codec
        self._decompressor = zstandard.ZstdDecompressor()
        self._place = "its list of threads. Nothing was imported"
        check_first_line(stream)
        self.thread_ids: list[str] = self._block()

    def take(self, thread_id: str) -> Parcel:
        """The next parcel, which is that of `thread_id`."""
        self._place = f"thread {thread_id}. That thread and the later ones were not imported"
        parcel = Parcel(*self._block())
        if parcel.thread_id != thread_id:
            raise InputError(f"The file is damaged in {self._place}.")
        return parcel

    def require_end(self) -> None:
        if self._stream.read(1):
            raise InputError("The file goes on after its last thread. What follows was not imported.")

    def _block(self) -> Any:
        header = self._read(_SIZE_AND_SUM.size)
        self._check(header, *_SUM.unpack(self._read(_SUM.size)))
        size, checksum = _SIZE_AND_SUM.unpack(header)
        self._check(data := self._read(size), checksum)
        stored = Blob(*ormsgpack.unpackb(data))
        if stored.type != _BLOCK_TYPE and not self._codec.cipher:
            raise SettingError("The file is encrypted: import it with the serde= that wrote it")
        try:
            return ormsgpack.unpackb(self._decompressor.decompress(self._codec.decrypt(stored).data))
        except (ValueError, zstandard.ZstdError) as error:
            raise SettingError(f"The file was encrypted with another key ({error})") from None

    def _read(self, size: int) -> bytes:
        data = self._stream.read(size)
        while len(data) < size:
            if not (more := self._stream.read(size - len(data))):
                raise InputError(f"The file is cut short in {self._place}.")
            data += more
        return data

    def _check(self, data: bytes, checksum: int) -> None:
        if zlib.crc32(data) != checksum:
            raise InputError(f"The file is damaged in {self._place}.")
