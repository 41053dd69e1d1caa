"""Makes a traceback that went through TVM's FFI readable."""

import re

# A frame: its place, then any lines of source and carets.
_FRAME = re.compile(r'^  File "(?P<file>[^"]*)", line \d+, in (?P<name>.*)\n(?:    .*\n)*', re.M)
_PLUMBING = re.compile(
    r"<unknown>|tvm_ffi/|/tvm/ir/(transform|utils)\.py|/contextlib\.py"
    r"|/relax_fuse/(checker/execution|runner/(pass_trace|pipelines|own_passes))\.py"
)


def without_plumbing(text: str) -> str:
    """`text` less the frames that only pass a call on, which are most of them."""

    def kept(frame: re.Match[str]) -> str:
        is_plumbing = _PLUMBING.search(frame["file"]) or frame["name"] == "_pass_func"
        return "" if is_plumbing else re.sub(r"(?m)^ +\n", "", frame[0])

    return _FRAME.sub(kept, text).rstrip()
