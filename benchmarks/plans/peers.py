"""What a user could do instead of a plan, with as many model steps. Each peer is a list of settings to try."""

import itertools
import math
from dataclasses import replace

import numpy as np

SHIFTS = (0.5, 0.7, 1.0, 1.4, 2.0, 3.0, 4.5)
BENDS = (0.65, 0.8, 1.0, 1.25)


def _guided(backbone, call, x, sigma, labels):
    cond, uncond = backbone.both(x, sigma, labels)
    return cond + call.omega * (cond - uncond)


def lagrange(known, at):
    return [math.prod((at - b) / (a - b) for b in known if b != a) for a in known]


def extrapolating(backbone, call, x, labels, sigmas, order, runs=None):
    """Continues the last `order + 1` outputs as a polynomial: over each step as Adams-Bashforth does, or, given the
    steps that it `runs`, to the start of each step that it skips. Order 0 is Euler, or holding the output.
    """
    known, outputs = [], []
    for index, (sigma, following) in enumerate(itertools.pairwise(sigmas)):
        if runs is None or index in runs:
            known = [sigma, *known][: order + 1]
            outputs = [_guided(backbone, call, x, sigma, labels), *outputs][: order + 1]
        weights = lagrange(known, (sigma + following) / 2 if runs is None else sigma)
        x = x + (following - sigma) * sum(weight * output for weight, output in zip(weights, outputs, strict=True))
    return x


def dpm_solver(backbone, call, x, labels, sigmas):
    """DPM-Solver++(2M), with first-order steps from pure noise and to the data."""
    alphas = [1.0 if backbone.exploding else 1 - sigma for sigma in sigmas]
    before, last_length = None, math.inf
    for (sigma, following), (alpha, next_alpha) in zip(
        itertools.pairwise(sigmas), itertools.pairwise(alphas), strict=True
    ):
        denoised = estimate = x - sigma * _guided(backbone, call, x, sigma, labels)
        shrink = following * alpha / (sigma * next_alpha)
        length = -math.log(shrink) if shrink else math.inf
        if max(length, last_length) < math.inf:
            estimate = denoised + length / (2 * last_length) * (denoised - before)
        x, before, last_length = following / sigma * x + next_alpha * (1 - shrink) * estimate, denoised, length
    return x


def _spaced(steps, count, early, late):
    place = steps * (1 - (1 - (np.arange(count) / count) ** early) ** (1 / late))
    offsets = np.maximum.accumulate(place.round() - np.arange(count)).clip(max=steps - count)
    return frozenset((offsets + np.arange(count)).astype(int).tolist())


def settings(backbone, call, count):
    """{peer: [(function, its further arguments)]} for `count` model steps."""
    fewer = [backbone.sigmas(replace(call, steps=count, shift=shift)) for shift in SHIFTS]
    stock = backbone.sigmas(call)
    choices = {_spaced(len(stock) - 1, count, *bends) for bends in itertools.product(BENDS, repeat=2)}
    return {
        "fewer Euler steps": [(extrapolating, grid, 0) for grid in fewer],
        "second order": [*((extrapolating, grid, 1) for grid in fewer), *((dpm_solver, grid) for grid in fewer)],
        "holding": [(extrapolating, stock, 0, runs) for runs in choices],
        "forecasting": [(extrapolating, stock, order, runs) for runs in choices for order in (1, 2)],
    }
