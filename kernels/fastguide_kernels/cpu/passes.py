"""The loops over one dense tile of one sample. Each is compiled for its latents' dtypes and for the terms it needs.

A loop is `loop(latents, count, weights, sums)`: the addresses of the tile in each slot, its length, a `WEIGHTS` record,
and the doubles that it adds its sums to. It works in the model's units. A count is a multiple of `LANES`, or else less
than that, with zeros behind the last element.
"""

import functools

import numpy as np
from numba import types

from fastguide_kernels.cpu.lanes import (
    LANES,
    add_products,
    add_scaled,
    fill,
    load,
    minus,
    scaled,
    store,
    total,
    zero_sums,
)
from fastguide_kernels.cpu.native import at, compiled
from fastguide_kernels.operands import GEOMETRY_SUMS, MAX_HISTORY

# The slots of the latents. Only OUT and KEEP are written.
X, COND, UNCOND, OUT, KEEP, HISTORY = range(6)
SLOTS = HISTORY + MAX_HISTORY
Forms = tuple[int, ...]  # how the latent in each slot is stored

_NUMBERS = "lean", "omega", "extra", "scale", "state", "step", "cond_mean", "delta_mean"
WEIGHTS = np.dtype(
    [*[(name, "f4") for name in _NUMBERS], ("history", "f4", MAX_HISTORY), ("forecast", "f4", 1 + MAX_HISTORY)]
)
_LOOP = types.void(*[types.int64] * 4)


@functools.cache
def step_loop(forms: Forms, leans: bool, rule: str, mixes: bool, geometry: bool, checks: bool) -> int:
    """The loop that writes the result, and the guided velocity if it is kept.

    With `geometry` it also sums for the statistics, and with `checks` for the check of a forecast.
    """
    x_form, cond_form, uncond_form, out_form, keep_form, form0, form1, form2, form3 = forms
    ruled, from_uncond = rule != "", rule == "zero_star"

    def step(latents: int, count: int, weights: int, sums: int) -> None:
        p, w = at(latents, np.int64), at(weights, WEIGHTS)
        # Read before the loop, since LLVM cannot know that a store leaves these alone.
        x_at, cond_at, uncond_at, out_at, keep_at = p[X], p[COND], p[UNCOND], p[OUT], p[KEEP]
        at0, at1, at2, at3 = p[HISTORY], p[HISTORY + 1], p[HISTORY + 2], p[HISTORY + 3]
        lean, omega, extra, scale, state, dt = w.lean, w.omega, w.extra, w.scale, w.state, w.step
        w0, w1, w2, w3 = w.history[0], w.history[1], w.history[2], w.history[3]
        fx, f0, f1, f2, f3 = w.forecast[0], w.forecast[1], w.forecast[2], w.forecast[3], w.forecast[4]
        cond_cond = delta_delta = x_x = x_delta = miss_miss = zero_sums()
        for i in range(0, count, LANES):
            x, cond = load(x_at, i, x_form), load(cond_at, i, cond_form)
            uncond = load(uncond_at, i, uncond_form) if uncond_form else cond
            delta = minus(cond, uncond)
            if leans:
                cond, uncond = add_scaled(cond, lean, x), add_scaled(uncond, lean, x)
            velocity = add_scaled(cond, omega, delta)  # Eq. 6
            if ruled:
                velocity = add_scaled(velocity, extra, uncond if from_uncond else cond)
            result = add_scaled(scaled(state, x) if mixes else x, dt, velocity)  # Eq. 4
            miss = add_scaled(scaled(-scale, velocity), fx, x)  # which the compiler drops unless it is summed
            if form0:
                earlier = load(at0, i, form0)
                result, miss = add_scaled(result, w0, earlier), add_scaled(miss, f0, earlier)
            if form1:
                earlier = load(at1, i, form1)
                result, miss = add_scaled(result, w1, earlier), add_scaled(miss, f1, earlier)
            if form2:
                earlier = load(at2, i, form2)
                result, miss = add_scaled(result, w2, earlier), add_scaled(miss, f2, earlier)
            if form3:
                earlier = load(at3, i, form3)
                result, miss = add_scaled(result, w3, earlier), add_scaled(miss, f3, earlier)
            store(out_at, i, out_form, result)
            store(keep_at, i, keep_form, scaled(scale, velocity))
            if geometry:
                cond_cond, delta_delta = add_products(cond_cond, cond, cond), add_products(delta_delta, delta, delta)
                x_x, x_delta = add_products(x_x, x, x), add_products(x_delta, x, delta)
            if checks:
                miss_miss, x_x = add_products(miss_miss, miss, miss), add_products(x_x, x, x)
        if checks:
            for k, value in enumerate((miss_miss, x_x)):
                at(sums, np.float64)[k] += total(value)
        if geometry:
            for k, value in enumerate((cond_cond, delta_delta, x_x, x_delta)):
                at(sums, np.float64)[k] += total(value)

    return compiled(step, _LOOP, *forms, leans, rule, mixes, geometry, checks)


@functools.cache
def sum_loop(forms: Forms, leans: bool, rule: str, geometry: bool) -> int:
    """Sums for the statistics, for a rule, or for both. It writes no latent."""
    x_form, cond_form, uncond_form = forms
    ruled, from_uncond, centred = rule != "", rule == "zero_star", rule == "rescale"

    def reduce(latents: int, count: int, weights: int, sums: int) -> None:
        p, w = at(latents, np.int64), at(weights, WEIGHTS)
        x_at, cond_at, uncond_at, lean = p[X], p[COND], p[UNCOND], w.lean
        cond_mean, delta_mean = fill(w.cond_mean, count, cond_form), fill(w.delta_mean, count, cond_form)
        ones = fill(1.0, LANES, cond_form)
        cond_cond = delta_delta = x_x = x_delta = zero_sums()
        base_base = base_delta = moved_moved = base_sum = delta_sum = zero_sums()
        for i in range(0, count, LANES):
            x, cond = load(x_at, i, x_form), load(cond_at, i, cond_form)
            uncond = load(uncond_at, i, uncond_form) if uncond_form else cond
            delta = minus(cond, uncond)
            if leans:
                cond, uncond = add_scaled(cond, lean, x), add_scaled(uncond, lean, x)
            if geometry:
                cond_cond, delta_delta = add_products(cond_cond, cond, cond), add_products(delta_delta, delta, delta)
                x_x, x_delta = add_products(x_x, x, x), add_products(x_delta, x, delta)
            base = uncond if from_uncond else cond
            if centred:
                base, delta = minus(base, cond_mean), minus(delta, delta_mean)
                base_sum, delta_sum = add_products(base_sum, base, ones), add_products(delta_sum, delta, ones)
            if ruled:
                base_base, base_delta = add_products(base_base, base, base), add_products(base_delta, base, delta)
                moved_moved = add_products(moved_moved, delta, delta)
        for k, value in enumerate((cond_cond, delta_delta, x_x, x_delta)):
            at(sums, np.float64)[k] += total(value)
        for k, value in enumerate((base_base, base_delta, moved_moved, base_sum, delta_sum)):
            at(sums, np.float64)[GEOMETRY_SUMS + k] += total(value)

    return compiled(reduce, _LOOP, *forms, leans, rule, geometry)


@functools.cache
def backward_loop(forms: Forms) -> int:
    """X holds the result's gradient. Those of cond and uncond go to OUT and KEEP, and omega's to the first sum."""
    grad_form, cond_form, uncond_form, to_cond_form, to_uncond_form = forms[:HISTORY]

    def backward(latents: int, count: int, weights: int, sums: int) -> None:
        p, w = at(latents, np.int64), at(weights, WEIGHTS)
        grad_at, cond_at, uncond_at, to_cond, to_uncond = p[X], p[COND], p[UNCOND], p[OUT], p[KEEP]
        omega, dt, along_delta = w.omega, w.step, zero_sums()
        for i in range(0, count, LANES):
            grad = scaled(dt, load(grad_at, i, grad_form))
            along_delta = add_products(
                along_delta, grad, minus(load(cond_at, i, cond_form), load(uncond_at, i, uncond_form))
            )
            store(to_cond, i, to_cond_form, scaled(1 + omega, grad))
            store(to_uncond, i, to_uncond_form, scaled(-omega, grad))
        at(sums, np.float64)[0] += total(along_delta)

    return compiled(backward, _LOOP, *forms[:HISTORY])
