"""The attention functions that TVM's `PagedKVCache` calls, as kernels of ours."""
