import math

import numpy as np
import pytest
import torch

import fastguide as fg

X = torch.ones(2, 3)
GOOD = {"x": X, "v_cond": X, "v_uncond": X, "omega": 1.0, "s": 0.1, "t": 0.2}
SIGMAS = {"s": None, "t": None, "sigma": 0.9, "sigma_next": 0.8}
BOUND = fg.LearnedSchedule(4).bind(torch.ones(2, 4))

REFUSALS = [
    ({"guidance_scale": 2.0}, "exactly one of omega and guidance_scale"),
    ({"omega": None}, "exactly one of omega and guidance_scale"),
    ({"sigma": 0.5}, "exactly one pair"),
    ({"t": None}, "exactly one pair"),
    ({"t": None, "sigma_next": 0.5}, "exactly one pair"),
    ({"t": 999}, "t must lie in .* not a timestep"),
    ({"s": -0.1}, "s must lie in"),
    ({"s": math.nan}, "s must lie in"),
    ({"t": torch.tensor([0.5, 500.0])}, "t must lie in"),
    ({"t": torch.tensor(500)}, "t must lie in"),
    ({"s": torch.tensor(0.1).half()}, "s is torch.float16.*float32"),
    ({"t": torch.tensor([0.5, 0.5]).bfloat16()}, "t is torch.bfloat16"),
    ({"t": np.float16(0.5)}, "t is float16"),
    ({"omega": math.nan}, "omega must be finite"),
    ({"omega": torch.tensor([1.0, math.nan])}, "omega must be finite"),
    ({"omega": None, "guidance_scale": math.inf}, "guidance_scale must be finite"),
    ({"omega": None, "guidance_scale": fg.Constant(1)}, "guidance_scale must be a number"),
    ({"omega": "7.5"}, "omega must be a number"),
    ({"omega": torch.ones(3)}, "omega has shape .* 2 samples"),
    ({"omega": torch.ones(2, 1)}, "omega has shape"),
    ({"s": torch.zeros(3)}, "s has shape"),
    ({"omega": torch.ones(2, device="meta")}, "omega is on meta"),
    ({"v_cond": torch.ones(2, 1)}, "v_cond has shape"),
    ({"v_uncond": X.to("meta")}, "v_uncond is on meta"),
    ({"v_uncond": None}, "v_uncond must be a tensor"),
    ({"x": X.long()}, "x must be float32"),
    ({"v_cond": X.double()}, "v_cond must be float32"),
    (dict.fromkeys(["x", "v_cond", "v_uncond"], X.sum()), "batch dimension"),
    ({"t": 0.1, "return_stats": True}, "must go forward: pass s < t"),
    ({"t": torch.tensor([0.5, 0.0]), "return_stats": True}, "must go forward"),
    (SIGMAS | {"sigma_next": 0.95, "return_stats": True}, "pass sigma_next < sigma"),
    (SIGMAS | {"sigma": 14.0, "return_stats": True}, "sigma must lie in"),
    (SIGMAS | {"sigma": 14.0, "omega": BOUND}, "sigma must lie in"),
    (SIGMAS | {"sigma": math.inf}, "sigma must lie in"),
    (SIGMAS | {"sigma": 14.0, "omega": fg.Interval(2, 0, 1)}, "sigma must lie in"),
    (SIGMAS | {"sigma": torch.tensor([0.9, 1.5]), "omega": fg.ClampLinear(2, 1)}, "sigma must lie in"),
    (SIGMAS | {"sigma": 0.0, "prediction": "denoised"}, "no velocity at the data"),
    ({"prediction": "epsilon"}, "prediction must be"),
    ({"v_uncond": None, "omega": torch.tensor([0.0, 1.0])}, "known to be zero"),
    ({"v_uncond": None, "omega": None, "guidance_scale": 0.0}, "known to be zero"),
    ({"v_uncond": None, "omega": BOUND}, "known to be zero"),
    ({"backend": "cuda"}, "backend must be"),
    ({"rule": "apg"}, "rule must be"),
    ({"out": X.half()}, "out is torch.float16"),
    ({"out": torch.ones(3, 2)}, "out has shape"),
    ({"out": torch.ones(1, 3).expand(2, 3)}, "out is an expanded"),
    ({"omega": BOUND.schedule}, "schedule.bind"),
    ({"omega": BOUND.schedule.bind(torch.ones(5, 4))}, "bound to 5 prompts"),
]


@pytest.mark.parametrize(("change", "message"), REFUSALS)
def test_refusals_name_the_argument(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fg.guided_euler_step(**GOOD | change)


def test_numpy_scalars_and_parameters_are_accepted():
    change = {"x": torch.nn.Parameter(X), "omega": np.float32(2), "s": np.float64(0), "t": 1}
    assert torch.equal(fg.guided_euler_step(**GOOD | change), 2 * X)
