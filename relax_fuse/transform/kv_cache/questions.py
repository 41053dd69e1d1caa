"""Asks a cache where its pages and its tables lie, which its runtime has no call for.

It does pass them to the decode function that it was given, along with the caller's scale. So a
scale that no float32 can hold carries the address of a *record* on the host, and our decode
function, given one, notes its arguments there and launches nothing. Any other function just attends
to scratch, and the record stays blank. Nothing is kept between steps, or shared between threads.
"""

from __future__ import annotations

from typing import Any

from tvm import tirx

from relax_fuse.bridge.host_code import DATA, SHAPE, HostCode
from relax_fuse.ir import dtypes

from .creation import MOST_IN_A_STEP, padded, with_wide_scale

#: How a record starts: how many levels the step has, and where the tables of each are.
LAYOUT = ("levels", *(f"{x}{level}" for level in "01" for x in ("indptr", "listed", "lengths")))
_LEVELS, _TABLES, _MOST_LEVELS = 0, 1, 2
# The rest: for each answer, in order, the address of its layer's pages follows these.
_ANSWERS, _ROOM, _SIGNATURE, _WORDS, _WORDS_USED, _PAGE_COUNT, _PAGES = range(
    len(LAYOUT), len(LAYOUT) + 7
)
#: A question is an address times this.
_MARK = -(2.0**900)
#: Where the queries of later questions are said to be, which tells the merge to do nothing either.
_NOWHERE = 1 << 12
#: A step is given the words up to a power of two, so that few graphs serve all steps.
_FEWEST_WORDS = 1 << 16


def record_size(questions: int) -> int:
    return _PAGES + _MOST_LEVELS * questions


def _record(code: HostCode, tensor: tirx.Var, size: int = _PAGES) -> Any:
    return code.words(code.words(tensor)[DATA], size)


def _handles(*names: str) -> list[tirx.Var]:
    return [tirx.Var(name, "handle") for name in names]


def question(questions: int) -> tirx.PrimFunc:
    """From a new record to the scale that asks for it to be filled."""
    code, (tensor,) = HostCode(), _handles("record")
    record = _record(code, tensor)
    for at in range(_PAGES):
        code.store(record, at, _MOST_LEVELS * questions if at == _ROOM else 0)
    address = code.words(tensor)[DATA].astype("float64")
    return code.function([tensor], address * tirx.const(_MARK, "float64"))


def answering(decode: tirx.PrimFunc, signature: int, *, has_tables: bool) -> tirx.PrimFunc:
    """`decode`, able to answer. One for a sliding window has tables that are of no use to us."""
    _, pages, *tables = list(decode.params)[:5]
    decode = with_wide_scale(decode)
    address = decode.params[-1] / tirx.const(_MARK, "float64")

    code = HostCode()
    record = code.words(address.astype("int64"), _PAGES)
    number = code.bind("number", record[_ANSWERS])
    code.store(record, _ANSWERS, number + 1)
    code.store(record, _SIGNATURE, signature)
    code.store(record, _PAGE_COUNT, pages.shape[0])
    start = code.address(pages.data) + pages.elem_offset * dtypes.itemsize(str(pages.dtype))
    noting = HostCode()
    noting.store(noting.words(address.astype("int64") + (_PAGES + number) * 8, 1), 0, start)
    code.only_if(number < record[_ROOM], noting)
    if has_tables:
        noting = HostCode()
        noting.store(record, _WORDS, noting.address(tables[0].data))
        for at, table in enumerate(tables):
            noting.store(record, _TABLES + number * len(tables) + at, table.elem_offset)
            end = (table.elem_offset + table.shape[0]).astype("int64")
            noting.store(record, _WORDS_USED, tirx.max(record[_WORDS_USED], end))
        code.only_if(tirx.all(record[_LEVELS] == 0, number < _MOST_LEVELS), noting)

    is_asked = tirx.all(address >= 1.0, address < tirx.const(2.0**63, "float64"))
    return decode.with_body(tirx.IfThenElse(is_asked, code.body, decode.body))


def idle_when_asked(merge: tirx.PrimFunc) -> tirx.PrimFunc:
    code = HostCode()
    address = code.address(merge.params[0].data)
    code.statements.append(tirx.IfThenElse(address != _NOWHERE, merge.body, None))
    return merge.with_body(code.body)


def verdict(signature: int) -> tirx.PrimFunc:
    """After one question, whether this is a step of plain decoding for `rows` sequences.

    Every level must have answered. The runtime lays out the positions, a table of its own for each
    level, and then the first `indptr`, so where that lies says how many there are.
    It also moves `queries` to `_NOWHERE`, for the questions that may follow.
    """
    code, rows = HostCode(), tirx.Var("rows", "int64")
    tensor, positions, queries = handles = _handles("record", "positions", "queries")
    record, given = _record(code, tensor), code.words(positions)
    levels = code.bind("levels", record[_ANSWERS])
    code.store(record, _LEVELS, levels)
    code.store(code.words(queries), DATA, _NOWHERE)

    is_plain = tirx.all(
        record[_SIGNATURE] == signature,
        code.words(given[SHAPE], 1)[0] == rows,
        levels <= _MOST_LEVELS,
        record[_WORDS] == given[DATA],
        record[_TABLES] == padded(rows) + levels * padded(rows + 1),
        record[_WORDS_USED] <= MOST_IN_A_STEP,
    )
    return code.function([*handles, rows], is_plain)


def lending(layers: int) -> tirx.PrimFunc:
    """Makes views of no elements into the words, and the pages of each later question's layer."""
    code = HostCode()
    tensor, words, *pages = handles = _handles("record", "words", *["pages"] * layers)
    record = _record(code, tensor, record_size(1 + layers))

    def point(view: tirx.Var, address: Any, extent: Any) -> None:
        fields = code.words(view)
        code.store(fields, DATA, address)
        code.store(code.words(fields[SHAPE], 1), 0, extent)

    bits = 64 - tirx.clz(tirx.max(record[_WORDS_USED], _FEWEST_WORDS) - 1)
    point(words, record[_WORDS], tirx.const(1, "int64") << bits.astype("int64"))
    for number, view in enumerate(pages, 1):
        point(view, record[_PAGES + number * record[_LEVELS]], record[_PAGE_COUNT])
    return code.function(handles)
