"""The Flux example as a diffusers pipeline: a plan's wall time, and the caches that work inside a transformer."""

import contextlib
import copy
import io
import itertools
import statistics
import time

import cache_dit
import diffusers
import torch
from diffusers import hooks

import fastguide as fg
from benchmarks.measure import synchronize
from benchmarks.plans.backbones import NEGATIVE
from fastguide.families import pack, unpack


def fresh_pipeline(backbone):
    parts = backbone.pipe.components | {"transformer": copy.deepcopy(backbone.pipe.transformer)}
    parts["scheduler"] = diffusers.FlowMatchEulerDiscreteScheduler(shift=backbone.stock.shift)
    pipe = diffusers.FluxPipeline(**parts)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def call(backbone, pipe, x, labels):
    embeddings = {
        f"{sign}{name}": backbone.prompts[key][rows]
        for sign, rows in [("", labels), ("negative_", torch.full_like(labels, NEGATIVE))]
        for name, key in [("prompt_embeds", "tokens"), ("pooled_prompt_embeds", "pooled")]
    }
    options = {"true_cfg_scale": backbone.stock.omega + 1, "num_inference_steps": backbone.stock.steps}
    return unpack(pipe(latents=pack(x), height=32, width=32, output_type="latent", **embeddings, **options)[0], x)


def _with_work(backbone, enable, x, labels):
    """The latents, and the multiply-adds of the linear layers that ran."""
    pipe, work = fresh_pipeline(backbone), []
    for layer in pipe.transformer.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(lambda layer, _, output: work.append(output.numel() * layer.in_features))
    enable(pipe)
    return call(backbone, pipe, x, labels), sum(work)


def _hook(config):
    return lambda pipe: pipe.transformer.enable_cache(config)


def _cache_dit(threshold, warm_up, order):
    def enable(pipe):
        config = cache_dit.DBCacheConfig(
            Fn_compute_blocks=1, residual_diff_threshold=threshold, max_warmup_steps=warm_up, enable_separate_cfg=True
        )
        pipe.__class__ = type("FluxPipeline", (type(pipe),), {})  # cache-dit patches the class that it is given
        calibrator = cache_dit.TaylorSeerCalibratorConfig(taylorseer_order=order) if order else None
        cache_dit.enable_cache(pipe, cache_config=config, calibrator_config=calibrator)

    return enable


def _settings(backbone, x, labels):
    steps = backbone.stock.steps
    with contextlib.redirect_stdout(printed := io.StringIO()):  # which is the only place that MagCache puts them
        _with_work(backbone, _hook(hooks.MagCacheConfig(calibrate=True, num_inference_steps=steps)), x, labels)
    line = next(line for line in printed.getvalue().splitlines() if line.startswith("[1.0"))
    ratios = [float(number) for number in line.strip("[]").split(",")]
    taylor = itertools.product((2, 3, 4, 5, 6), (1, 2), (1, 2))
    mag = itertools.product((0.03, 0.1, 0.3, 1.0), (2, 4, 6), (0.04, 0.15))
    return {
        "TaylorSeer": [
            _hook(hooks.TaylorSeerCacheConfig(every, warm_up, None, order, torch.float32, use_lite_mode=True))
            for every, warm_up, order in taylor
        ],
        "MagCache": [_hook(hooks.MagCacheConfig(*numbers, steps, ratios)) for numbers in mag],
        "FirstBlockCache": [_hook(hooks.FirstBlockCacheConfig(limit)) for limit in (0.1, 0.15, 0.2, 0.3, 0.5, 1.0)],
        "cache-dit": [_cache_dit(*numbers) for numbers in itertools.product((0.15, 0.3, 0.6), (1, 3), (0, 1))],
    }


def caches(backbone, x, labels):
    """Yields each setting's name, latents, and share of the stock call's work."""
    whole = _with_work(backbone, lambda pipe: None, x, labels)[1]
    for name, settings in _settings(backbone, x[:8], labels[:8]).items():
        for enable in settings:
            latents, work = _with_work(backbone, enable, x, labels)
            yield name, latents, work / whole


def wall_times(backbone, plan, speeds, x, labels, rounds=5):
    """Yields each speed, its share of the passes, and its share of the stock call's time, taken in turn."""
    pipe, seconds, passes = fresh_pipeline(backbone), {speed: [] for speed in (1, *speeds)}, {}
    for speed in [*seconds] * (rounds + 1):
        with fg.guide(pipe, plan=plan.at_speed(speed)) if speed > 1 else contextlib.nullcontext() as report:
            start = time.perf_counter()
            call(backbone, pipe, x, labels)
            synchronize()
            seconds[speed].append(time.perf_counter() - start)
            passes[speed] = report and report.rows / (2 * len(x) * backbone.stock.steps)
    for speed in speeds:
        yield speed, passes[speed], statistics.median(seconds[speed][1:]) / statistics.median(seconds[1][1:])
