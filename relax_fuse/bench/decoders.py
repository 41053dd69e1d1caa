"""The sizes of the decoders that `bench` runs."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Decoder:
    """A Llama, `batch` of whose sequences each have `length` tokens in a cache of `capacity`."""

    batch: int
    layers: int
    width: int
    hidden: int
    vocabulary: int
    heads: int = 32
    kv_heads: int = 8
    length: int = 1500
    capacity: int = 2048
    is_int4: bool = False

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def weights(self) -> int:
        """The elements of all of its matrices, with one for the embedding and the head."""
        layer = 2 * self.width + 2 * self.kv_heads * self.head_size + 3 * self.hidden
        return self.width * (self.layers * layer + self.vocabulary)

    @property
    def cached(self) -> int:
        """The elements of the cache that a step reads."""
        return 2 * self.layers * self.batch * self.kv_heads * (self.length + 1) * self.head_size

    def __str__(self) -> str:
        return f"batch={self.batch} layers={self.layers} width={self.width} length={self.length}"


#: One step, written in PyTorch with a static cache.
DECODERS = {
    "decode_1b_b1": Decoder(1, 16, 2048, 8192, 128256),
    "decode_8b_8layers_b1": Decoder(1, 8, 4096, 14336, 32000),
    "decode_8b_8layers_b16": Decoder(16, 8, 4096, 14336, 32000),
}


@dataclass(frozen=True)
class Served:
    """A function of a Llama in Relax with a paged cache. Only `batch_decode` uses the batch."""

    sizes: Decoder
    function: str

    def __str__(self) -> str:
        return f"{self.function} {self.sizes}"


SERVED = {
    f"paged{'_int4' * is_int4}_{function}": Served(
        Decoder(16, 4, 4096, 14336, 32000, length=2048, is_int4=is_int4), function
    )
    for is_int4 in (False, True)
    for function in ("prefill", "decode", "batch_decode")
}


@dataclass(frozen=True)
class Trained:
    """With a `rank`, a frozen Llama with adapters of that rank. With none, a whole GPT."""

    sizes: Decoder
    rank: int = 0

    def __str__(self) -> str:
        return f"{self.sizes} rank={self.rank}" if self.rank else str(self.sizes)


TRAINED = {
    "train_lora": Trained(Decoder(1, 2, 4096, 14336, 32000, length=2048), rank=16),
    "train_gpt": Trained(Decoder(8, 4, 768, 3072, 50304, heads=12, kv_heads=12, length=1024)),
}
