"""The guided Euler step as Triton kernels (`jit`, `launch`, `ops`) and as their PyTorch twins (`twin`).

Nothing here checks its arguments: `fastguide.step.calls` does. `twin` and `operands` import without Triton.
"""
