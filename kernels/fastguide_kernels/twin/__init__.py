"""The kernels in PyTorch: the back end for CPU and MPS, and the oracle of the kernels."""
