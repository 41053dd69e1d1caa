"""Times the first call of a Llama under `torch.compile`, in a process whose caches are empty and
then in another. It needs `transformers`, and a GPU for figures that mean anything.

    python tools/second_start.py relax_fuse inductor
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

#: PyTorch's timers of what AOTAutograd calls once it has traced.
_COMPILERS = ("relax_fuse", "compile_fx.<locals>.fw_compiler_base")
_CACHES = ("XDG_CACHE_HOME", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")


def first_call(backend: str, layers: int, width: int) -> tuple[float, float, float]:
    """Its seconds in all, in Dynamo, and in AOTAutograd's tracing."""
    import torch
    import transformers
    from torch._dynamo.utils import compilation_time_metrics

    from relax_fuse.frontend.backend import compile_graph

    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        use_cache=False,
    )
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"), torch.no_grad():
        model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16).eval()
        ids = torch.randint(config.vocab_size, (1, 128))
    fast = torch.compile(model, backend=compile_graph if backend == "relax_fuse" else backend)
    start = time.perf_counter()
    with torch.no_grad():
        fast(ids)[0].cpu()
    whole = time.perf_counter() - start

    def spent(*timers: str) -> float:
        return sum(sum(compilation_time_metrics.get(timer, ())) for timer in timers)

    dynamo = spent("_compile.compile_inner") - spent("OutputGraph.call_user_compiler")
    return whole, dynamo, spent("create_aot_dispatcher_function") - spent(*_COMPILERS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backends", nargs="+", choices=["relax_fuse", "inductor"])
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--width", type=int, default=2048)
    args = parser.parse_args()
    print("backend     start    whole  Dynamo  AOTAutograd    rest", flush=True)
    for backend in args.backends:
        with tempfile.TemporaryDirectory() as folder:
            os.environ.update({name: os.path.join(folder, name) for name in _CACHES})
            for start in ("first", "second"):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    timed = process.submit(first_call, backend, args.layers, args.width)
                    whole, dynamo, aot = timed.result()
                seconds = f"{whole:7.1f} {dynamo:7.1f} {aot:12.1f} {whole - dynamo - aot:7.1f}"
                print(f"{backend:11} {start:6} {seconds}", flush=True)


if __name__ == "__main__":
    main()
