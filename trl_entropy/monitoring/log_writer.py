"""Writes one run's records to one file. I/O errors produce warnings and never stop training."""

import logging
import os
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import BinaryIO

from ..checkpoint.files import RunId
from . import runlog
from .runlog import Record

logger = logging.getLogger(__name__)


def _find_logs(*directories: Path) -> list[Path]:
    """Return the run logs in `directories`, with the unnumbered ones first."""
    paths = {path for directory in directories for path in directory.glob(runlog.FILE_NAME.replace(".", "*."))}
    return sorted(paths, key=lambda path: (path.name != runlog.FILE_NAME, path))


def _create_unique_file(path: Path, first_number: int) -> Path:
    """Atomically create the first unused numbered variant of `path`, from `first_number`. Number 0 is `path` itself."""
    for number in count(first_number):
        candidate = path.with_suffix(f".{number}.jsonl") if number else path
        with suppress(FileExistsError):
            candidate.touch(exist_ok=False)
            break
    return candidate


class LogWriter:
    """Reopens the file for each write, because some mounted buckets expose a file's content only after it is closed."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._path: Path | None = None
        self._run_line = b""  # unique by its run id: a file belongs to this writer if this is its last `run` record
        self._run_line_offset = 0
        self._file_size = 0
        self._buffer = bytearray()
        self._warned_topics: set[str] = set()

    def rotate_log(self) -> Path | None:
        """Rename the directory's existing log to a numbered name. Return the new path, or None if nothing moved."""
        path = self._directory / runlog.FILE_NAME
        try:
            return path.replace(_create_unique_file(path, first_number=1)) if path.exists() else None
        except OSError as error:
            self._warn_write_error(error)
            return None

    def start_log(self, header: Record, checkpoint: Path | None = None, saved_by: RunId | None = None) -> None:
        """Rotate any existing log, and start a new one.

        Args:
            header: The fields of the `run` record.
            checkpoint: The checkpoint being resumed. The records up to its step are copied to the new log.
            saved_by: The id of the run that saved `checkpoint`.
        """
        history = self._read_history(checkpoint, saved_by, header["step"]) if checkpoint and saved_by else []
        rotated = self.rotate_log()
        copied = runlog.encode_records(history)
        self._run_line = runlog.encode_records([{"kind": "run", "version": runlog.VERSION, **header}])
        self._run_line_offset = len(copied)
        self._buffer = bytearray(copied + self._run_line)
        self.append_records([])
        if rotated and checkpoint:
            with suppress(OSError):
                content = rotated.read_bytes()
                if content == copied and not self._buffer:
                    rotated.unlink()  # the new log contains all of it
                elif content.partition(b"\n")[0] != copied.partition(b"\n")[0]:
                    message = f"Resuming {checkpoint}, which is not from the last run logged in {self._directory}."
                    self._warn_once("resume", f"{message} That log is kept as {rotated.name}.")

    def append_records(self, records: list[Record]) -> None:
        """Write `records`. Bytes that cannot be written stay buffered for the next call."""
        self._buffer += runlog.encode_records(records)
        try:
            with self._open_log() as file:
                while self._buffer:
                    written = file.write(bytes(self._buffer))
                    self._file_size += written
                    del self._buffer[:written]
        except OSError as error:
            self._warn_write_error(error)

    def _open_log(self) -> BinaryIO:
        """Open this run's log at its end, even if another run has renamed it or a user has edited or removed it."""
        if self._path:
            with suppress(FileNotFoundError):
                file = self._path.open("r+b", buffering=0)
                file.seek(self._run_line_offset)
                run_line = file.read(len(self._run_line))
                # A full disk may have truncated the `run` record.
                if self._run_line.startswith(run_line) and file.seek(0, os.SEEK_END) == self._file_size:
                    return file
                file.close()
            self._path = self._relocate_log()
        if not self._path:
            self._directory.mkdir(parents=True, exist_ok=True)
            self._path = _create_unique_file(self._directory / runlog.FILE_NAME, first_number=0)
        file = self._path.open("r+b", buffering=0)
        self._file_size = file.seek(0, os.SEEK_END)
        return file

    def _relocate_log(self) -> Path | None:
        """Return the file whose last `run` record is this run's. If none exists, buffer that record for a new file."""
        for path in _find_logs(self._directory):
            content = path.read_bytes()
            self._run_line_offset = content.rfind(b'{"kind":"run"')
            if content.startswith(self._run_line, self._run_line_offset):
                if path != self._path:
                    message = f"Another run has started in {self._directory}, so this run's log is now {path.name}."
                    self._warn_once("moved", f"{message} Give each run its own `output_dir`.")
                if not content.endswith(b"\n"):
                    self._buffer[:0] = b"\n"
                return path
        self._warn_once("write", f"{self._path} was removed or replaced. Training continues with a new log.")
        self._buffer[:0] = self._run_line
        self._run_line_offset = 0
        return None

    def _read_history(self, checkpoint: Path, run_id: RunId, step: int) -> list[Record]:
        """Return the records up to `step` from the log of `run_id`, the run that saved `checkpoint`."""
        for path in _find_logs(checkpoint.resolve().parent, self._directory):
            corrupt_lines: list[int] = []
            with suppress(OSError, ValueError):  # skip a log that is unreadable or of a later version
                records = [record for record in runlog.read(path, corrupt_lines.append) if record["step"] <= step]
                headers = [record for record in records if record["kind"] == "run" and record["step"] < step]
                if headers and headers[-1].get("stamp") == run_id:
                    if corrupt_lines:
                        self._warn_once("resume", f"Line {corrupt_lines[0]} of {path} is corrupt, and is skipped.")
                    return records
        return []

    def _warn_write_error(self, error: OSError) -> None:
        message = f"Cannot write the run log in {self._directory}: {error.strerror or error}."
        self._warn_once("write", f"{message} Training continues, and the write is retried at each step.")

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned_topics:
            self._warned_topics.add(topic)
            logger.warning(message)
