"""Our converters, which are asked ahead of TVM's."""

from . import (
    activations,
    attention,
    casts,
    converters,
    corrections,
    indexing,
    integer_products,
    logarithms,
    movements,
    ngrams,
    patches,
    pieces,
    pivoting,
    recurrent,
    resizing,
    selections,
    slicing,
    spectra,
    windows,
)

CONVERTERS = {
    op: converter
    for module in (
        *(activations, attention, casts, converters, corrections, indexing, integer_products),
        *(logarithms, movements, ngrams, patches, pieces, pivoting, recurrent, resizing),
        *(selections, slicing, spectra, windows),
    )
    for op, converter in module.CONVERTERS.items()
}
