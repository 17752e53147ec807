import importlib
import importlib.util
import os
import sys
from unittest import mock

import pytest
import torch

# Before Triton is imported. Where there is a GPU, the same tests run on it.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
# Proxies of the Hub advise a timeout of decades, on which httpcore2 2.19 overflows. It takes up to 24 days.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", "0")) > 2_000_000:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "2000000"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("interpreter") and os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("needs Triton's interpreter")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["torch", "cpu", "triton"])
def backend(request):
    if request.param == "triton":
        pytest.importorskip("triton")
    if request.param == "cpu" and torch.cuda.is_available():
        pytest.skip("these tests put their tensors on the GPU")
    return request.param


@pytest.fixture(scope="session")
def k_sampling():
    """k-diffusion's samplers, without the package's own __init__, which imports its whole training stack."""
    if (spec := importlib.util.find_spec("k_diffusion")) is None:
        pytest.skip("needs pip install --no-deps k-diffusion, which make test does")
    unused = dict.fromkeys(["torchdiffeq", "k_diffusion.utils"], mock.Mock())
    unused["k_diffusion.utils"].append_dims = lambda value, ndim: value.reshape(-1, *[1] * (ndim - 1))
    for name in ("scipy.integrate", "torchsde"):  # which must outlive the patch
        importlib.import_module(name)
    with mock.patch.dict(sys.modules, unused | {"k_diffusion": importlib.util.module_from_spec(spec)}):
        return importlib.import_module("k_diffusion.sampling")
