"""Keeps the IR after each pass of a pipeline."""

import re
from pathlib import Path

from relax_fuse.errors import UsageError
from relax_fuse.runner.library import constant_bytes
from relax_fuse.runner.pass_trace import Change

_OURS = re.compile(r"\d{3,}_[\w.]*\.py|kernels\.cu")
_LONGEST_NAME, _MOST_CONSTANT_BYTES = 60, 2**20


def prepare(directory: Path) -> Path:
    """Makes `directory`, and removes an earlier dump's files from it, but nothing else."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        for path in directory.iterdir():
            if _OURS.fullmatch(path.name):
                path.unlink()
    except OSError as error:
        raise UsageError(f"cannot dump to {directory}: {error.strerror}") from None
    return directory


def keep(path: Path, text: str) -> None:
    """A full disk must not pass for a fault of the pipeline that is being dumped."""
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot dump to {path}: {error.strerror}") from None


def keep_step(directory: Path, step: int, change: Change) -> None:
    name = re.sub(r"[^\w.]", "_", change.by.name)[:_LONGEST_NAME]
    # With its constants, so that the file can be checked in its turn.
    text = change.result.script(show_meta=constant_bytes(change.result) <= _MOST_CONSTANT_BYTES)
    keep(directory / f"{step:03}_{name}.py", text + "\n")
