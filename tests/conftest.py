import os

from support.nvidia import compile_cuda  # noqa: F401  A fixture.

from relax_fuse.ir import verifier

verifier.is_on = True
# Tests plant faults in the compiler, and count its work.
os.environ["RELAX_FUSE_CACHE_MB"] = "0"
