"""Writes a failure as a script that needs no other file."""

from __future__ import annotations

import base64
import json
import math
import os
import re
import tempfile
import textwrap
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import tvm
import tvm_ffi

from relax_fuse.errors import UsageError
from relax_fuse.frontend.files import load_module
from relax_fuse.runner.own_passes import lasting_name

from .failure import Failure, Subject

_MOST_LISTED_ELEMENTS = 256
_PLAIN_NAME = re.compile(r"[\w.]*", re.ASCII)

_SCRIPT = """\
# coding: utf-8
{comment}

from __future__ import annotations

import base64
import sys
import zlib
from typing import TypeVar

import ml_dtypes
import numpy as np
import tvm
from numpy import inf, nan
from tvm.script import ir as I
from tvm.script import relax as R
from tvm.script import tirx as T
from tvm.tirx.layout import Axis

import relax_fuse

{module}

inputs = [
{inputs}]

if __name__ == "__main__":
{pipeline}
    target = {target!r}
    result = relax_fuse.check(Module, inputs, pipeline=pipeline, target=target{options})
    raise SystemExit(result.exit_status)
"""


def destination(output: str | Path) -> Path:
    """Refuses now, rather than after a long search, a path at which no script can be written."""
    path = Path(os.path.realpath(output))
    nearest = next(each for each in (path, *path.parents) if os.path.lexists(each))
    # A script is moved into place, which would put a file where a device was.
    if nearest == path and not os.path.isfile(path):
        raise UsageError(f"cannot write {output}: it is not a regular file")
    folder = path.parent if nearest == path else nearest
    if not os.path.isdir(folder) or not os.access(folder, os.W_OK):
        raise UsageError(f"cannot write {output}: {folder} is not a writable directory")
    return path


def write_script(failure: Failure, subject: Subject, path: Path) -> None:
    """Running the script checks the module again. It is also a FILE for every command."""
    saved = tvm.ir.save_json(failure.mod)
    printed = re.sub(r"^# from .*\n", "", failure.mod.script(show_meta=True), flags=re.MULTILINE)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, "draft.py")
            draft.write_text(_text(failure, subject, printed.strip()), encoding="utf-8")
            # TVM prints some modules in a way that it cannot read back. Those travel as JSON.
            if not (_has_plain_names(saved) and _holds(draft, failure.mod)):
                loaded = f"tvm.ir.load_json({_packed(saved.encode())}.decode())"
                module = f"{_commented(failure.mod.script())}\nModule = {loaded}"
                draft.write_text(_text(failure, subject, module), encoding="utf-8")
            os.replace(draft, path)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def _has_plain_names(saved: str) -> bool:
    """TVM prints some names as they are, and any other than these could then be read as code."""
    nodes = json.loads(saved)["nodes"]
    return all(_PLAIN_NAME.fullmatch(n["data"]) for n in nodes if n["type"] == "ffi.String")


def _holds(path: Path, mod: tvm.IRModule) -> bool:
    try:
        return bool(tvm_ffi.structural_equal(load_module(path), mod))
    except UsageError:
        return False


def _text(failure: Failure, subject: Subject, module: str) -> str:
    # On a machine with a GPU, or with more patience, these findings would not come again.
    options = ', device="emulator"' if failure.finding.kind == "fault" else ""
    options += f", timeout={subject.timeout!r}" if failure.finding.kind == "hang" else ""
    options += ', out_of_range="clamp"' if subject.out_of_range == "clamp" else ""
    return _SCRIPT.format(
        comment=_commented(_wrapped(f"{failure.finding.kind} in {failure.finding}")),
        module=module,
        inputs="".join(f"    {_literal(value)},\n" for value in failure.inputs),
        pipeline=textwrap.indent(_finding_the_pipeline(subject.pipeline), "    "),
        target=_target(failure.target),
        options=options,
    )


def _finding_the_pipeline(pipeline: Any) -> str:
    """Lines that set `pipeline`, to the script's argument if it has one."""
    name, folder = lasting_name(pipeline) or (None, None)
    if name is None:
        usage = "Name the pass under test: python SCRIPT FILE.py:NAME"
        refusal = f"if len(sys.argv) < 2:\n    print({usage!r})\n    sys.exit(2)"
        return f"{refusal}\npipeline = sys.argv[1]"
    importing = f"sys.path.append({str(folder)!r})\n" if folder else ""
    return f"{importing}pipeline = sys.argv[1] if len(sys.argv) > 1 else {name!r}"


def _target(target: tvm.target.Target) -> dict[str, Any]:
    numbers = {name: value for name, value in target.attrs.items() if type(value) is int}
    return {"kind": "cuda", "arch": str(target.attrs["arch"]), **dict(sorted(numbers.items()))}


def _wrapped(text: str) -> str:
    return "\n".join(textwrap.fill(line, 98) for line in text.splitlines())


def _commented(text: str) -> str:
    lines = ("".join(c if c.isprintable() else "?" for c in line) for line in text.splitlines())
    return "\n".join(f"# {line}".rstrip() for line in lines)


def _packed(data: bytes) -> str:
    return f"zlib.decompress(base64.b64decode({base64.b64encode(zlib.compress(data))!r}))"


def _literal(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"({''.join(f'{_literal(item)}, ' for item in value)})"
    if not isinstance(value, np.ndarray | np.generic):
        return repr(value)
    name, shape = value.dtype.name, value.shape
    dtype = repr(name) if hasattr(np, name) else f"ml_dtypes.{name}"
    if math.prod(shape) > _MOST_LISTED_ELEMENTS:
        return f"np.frombuffer({_packed(value.tobytes())}, {dtype}).reshape({shape})"
    numbers = value.astype("float64") if "float" in name else value
    listed = f"np.array({numbers.tolist()}, {dtype})"
    return listed if value.size else f"np.zeros({shape}, {dtype})"
