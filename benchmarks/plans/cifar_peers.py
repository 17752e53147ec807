"""What a user could do on the pretrained model in place of a plan, tuned on the test pictures themselves."""

import functools
import itertools
import math

import diffusers as d
import numpy as np

from benchmarks.plans import cifar
from benchmarks.plans.cifar import BATCH, STEPS
from benchmarks.plans.peers import lagrange

SOLVERS = {
    "DDIM": (d.DDIMScheduler, {}),
    **{f"DPM-Solver++ {order}": (d.DPMSolverMultistepScheduler, {"solver_order": order}) for order in (2, 3)},
    **{f"UniPC {order}": (d.UniPCMultistepScheduler, {"solver_order": order}) for order in (2, 3)},
}
FINALISTS = 3  # the settings that are best on the first pictures run on all, where the best of them counts
SPACINGS = [{"timestep_spacing": spacing} for spacing in ("leading", "trailing")] + [{"use_karras_sigmas": True}]


def _weights(runs, order):
    """[STEPS, STEPS]: each step's forecast, as the polynomial through the latest steps that ran."""
    weights = np.zeros((STEPS, STEPS))
    for step in range(STEPS):
        known = [run for run in runs if run <= step][-order - 1 :]
        weights[step, known] = lagrange(known, step)
    return weights


def searched(denoised, count, order, fading):
    """The steps at which forecasts of the stock run's `denoised` pictures leave the least error, by a local search.

    An error at the noise level sigma is taken to reach the result times `(1 + sigma ** 2) ** (-fading / 2)`.
    """
    rows = denoised.transpose(0, 1).flatten(1).double().numpy()
    gram, sigmas = rows @ rows.T, np.array([*map(cifar.sigma_at, range(945, -1, -35)), 0.0])
    reach = (1 - sigmas[1:] / sigmas[:-1]) * (1 + sigmas[1:] ** 2) ** (-fading / 2)

    def cost(runs):
        errors = reach[:, None] * (_weights(runs, order) - np.eye(STEPS))
        gaps = np.add.reduceat(errors, runs)
        return np.einsum("gi,ij,gj->", gaps, gram, gaps)

    runs = tuple(STEPS * i // count for i in range(count))
    while True:
        moves = ({*runs} - {old} | {new} for old in runs[1:] for new in range(STEPS) if new not in runs)
        if cost(best := min((tuple(sorted(move)) for move in moves), key=cost)) >= cost(runs):
            return runs
        runs = best


def forecasting(sampler, runs, order, seeds):
    """Holds the denoised picture, or continues it as a polynomial, on the steps that are not in `runs`."""
    weights, seen, steps = _weights(runs, order), {}, itertools.count()

    def unet(x, t, **options):
        step, sigma = next(steps), cifar.sigma_at(t)
        state = x * math.hypot(1, sigma)
        if step in runs:
            output = cifar.pretrained().unet(x, t, **options)
            seen[step] = state - sigma * output[0]
            return output
        return ((state - sum(weights[step, run] * value for run, value in seen.items())) / sigma,)

    return cifar.run(sampler, unet, seeds)


def fewer_steps(solver, spacing, count, seeds):
    kind, config = SOLVERS[solver]
    return cifar.Pipeline(cifar.pretrained().unet, kind, config | spacing)(seeds, count)


def _settings(sampler, count):
    """{peer: [(function, its arguments)]}. With fewer steps, a sampler that adds noise gives another picture."""
    denoised, even = cifar.stock(sampler, BATCH)[:, :-1], tuple(STEPS * i // count for i in range(count))
    orders, fadings = ((0, 1, 2), (0.5, 1, 1.5)) if sampler == "DDIM" else ((0, 1), (1, 2))
    choices = [(searched(denoised, count, order, fading), order) for order in orders for fading in fadings]
    settings = {"forecast": [(forecasting, sampler, *choice) for choice in dict.fromkeys([*choices, (even, 0)])]}
    if sampler == "DDIM":
        pairs = [pair for pair in itertools.product(SOLVERS, SPACINGS) if pair != ("DDIM", SPACINGS[-1])]
        settings["fewer steps"] = [(fewer_steps, *pair, count) for pair in pairs]
    return settings


def best(sampler, count, pictures):
    """{peer: (its best setting, each picture's PSNR under it)} for `count` model passes."""

    def psnrs(setting, pictures=BATCH):
        function, *arguments = setting
        made = cifar.kept((function.__name__, *arguments), pictures, functools.partial(function, *arguments))
        return cifar.psnrs(made, cifar.stock(sampler, pictures)[:, -1])

    found = {}
    for name, tried in _settings(sampler, count).items():
        finalists = sorted(tried, key=lambda setting: -psnrs(setting).mean())[:FINALISTS]
        found[name] = max(((s[1:], psnrs(s, pictures)) for s in finalists), key=lambda entry: entry[1].mean())
    return found
