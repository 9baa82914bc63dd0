"""TensorBoard's event files, which hold the same rows as metrics.jsonl."""

import contextlib
import functools
import os
import struct
from pathlib import Path
from typing import Any

from jaxattn.utils.terminal import quoted

from .metrics import Mirror, Row

EVENTS_FOLDER = "tensorboard"

# A record is its length, a checksum, the event and another checksum.
_RECORD_HEAD, _RECORD_TAIL = struct.Struct("<Q4x"), 4


class TensorBoardLog(Mirror):
    def __init__(self, folder: Path, step: int) -> None:
        self._folder, self._step, self.place = folder / EVENTS_FOLDER, step, quoted(folder / EVENTS_FOLDER)

    @functools.cached_property
    def _writer(self) -> Any:
        from tensorboard.summary import Writer  # an extra

        for path in self._folder.glob("events.out.tfevents.*"):
            _drop_events_after(self._step, path)
        return Writer(str(self._folder))

    def write(self, row: Row) -> None:
        for name in row.keys() - {"step"}:
            self._writer.add_scalar(name, row[name], row["step"])

    def sync(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


def _drop_events_after(step: int, path: Path) -> None:
    """Truncate the file: a resume repeats those steps, and not all readers let the later event win."""
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.event_pb2 import Event

    size, keep = path.stat().st_size, 0
    with path.open("rb") as file, contextlib.suppress(struct.error, DecodeError):  # at a torn record
        while keep < size:
            (length,) = _RECORD_HEAD.unpack(file.read(_RECORD_HEAD.size))
            end = file.tell() + length + _RECORD_TAIL
            if not length or end > size or Event.FromString(file.read(length)).step > step:
                break
            keep = file.seek(end)
    if keep < size:
        os.truncate(path, keep)
