"""The Triton kernels (`jit`), and the code on the host that launches them."""
