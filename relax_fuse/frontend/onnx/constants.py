"""The forms of a constant that TVM does not read."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx

_LISTED = {
    "value_float": "float32",
    "value_floats": "float32",
    "value_int": "int64",
    "value_ints": "int64",
}


def value_of(constant: Any) -> np.ndarray:
    """Of a `Constant` node."""
    if len(constant.attribute) != 1:
        raise ValueError("it must have one value")
    name, value = constant.attribute[0].name, onnx.helper.get_attribute_value(constant.attribute[0])
    if name in _LISTED:
        return np.array(value, _LISTED[name])
    if name == "sparse_value":
        return dense(value)
    if name != "value" or value.data_type == onnx.TensorProto.STRING:
        raise ValueError("kernels cannot hold strings")
    return onnx.numpy_helper.to_array(value)


def dense(sparse: Any) -> np.ndarray:
    """Its indices are flat, or a row of coordinates for each value."""
    values, indices = map(onnx.numpy_helper.to_array, (sparse.values, sparse.indices))
    result = np.zeros(tuple(sparse.dims), values.dtype)
    if values.size:
        flat = indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, result.shape)
        result.flat[flat] = values
    return result
