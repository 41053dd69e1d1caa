"""The passes for modules that use TVM's `PagedKVCache`."""
