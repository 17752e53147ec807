"""The guided step's back ends: `gpu` in Triton, `cpu` in Numba, and `reference` in plain PyTorch.

Each has `step`, `stats` and `backward`, which take one `operands.Operands`. Nothing here checks its arguments:
`fastguide.step` does. Only `gpu` imports Triton, and only `cpu` imports Numba.
"""

import os

# A forked process has none of its parent's OpenMP threads, and would wait for them for ever. This is noted here, since
# the fork may come before the CPU back end is first used.
forked = False
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: globals().update(forked=True))
