"""The step in plain PyTorch: the oracle of the kernels, and the back end for whatever they do not cover."""
