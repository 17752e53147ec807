"""A stand-in for the part of ComfyUI that the nodes touch. test_hooks.py holds it to the real thing."""

import copy
import enum
import importlib.util
import math
import sys
from types import SimpleNamespace
from unittest import mock

import torch

from tests.comfyui.real import PACK
from tests.comfyui.standin_samplers import SAMPLERS

Kind = enum.Enum("Kind", "FLOW EPS")


def _copied(value):
    """The containers, but not what they hold."""
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    return list(value) if isinstance(value, list) else value


def _through(hook, options, owner, function):
    """`function` inside the wrappers that `options` hold for this hook."""
    for wrapper in reversed(sum(options["transformer_options"]["wrappers"].get(hook, {}).values(), [])):  # noqa: RUF017

        def function(*arguments, wrapper=wrapper, inner=function):
            return wrapper(type("Executor", (), {"__call__": staticmethod(inner), "class_obj": owner})(), *arguments)

    return function


class Sampling:
    def __init__(self, flow):
        self.flow = flow

    def noise_scaling(self, sigma, noise, picture):
        return sigma * noise + (1 - self.flow * sigma) * picture

    def percent_to_sigma(self, share):
        return 3 * (1 - share) / (3 - 2 * share) if self.flow else 14.6 * (0.002**share - 0.002 * share)

    def sigmas(self, steps):
        return torch.tensor([*(self.percent_to_sigma(step / steps) for step in range(steps)), 0.0])


class BaseModel(SimpleNamespace):
    manual_cast_dtype = None

    def get_dtype(self):
        return torch.float32

    def denoise(self, x, sigma, conds):
        """The mean over the prompts that are on."""
        outputs, sigma, sampling = [], float(sigma[0]), self.model_sampling
        for cond in conds or ():
            if cond.get("timestep_start", math.inf) >= sigma >= cond.get("timestep_end", 0):
                control, context = cond.get("control"), cond["cross_attn"].expand(len(x), -1, -1)
                hint = (
                    control.hint
                    if control and control.timestep_range[0] >= sigma >= control.timestep_range[1]
                    else None
                )
                scaled = x if sampling.flow else x / math.hypot(1, sigma)
                outputs.append(x - sigma * self.diffusion_model.network(scaled, sigma, context, hint))
        return sum(outputs) / len(outputs) if outputs else torch.zeros_like(x)


class Patcher:
    def __init__(self, network, flow=True, channels=4):
        self.model = BaseModel(diffusion_model=torch.nn.ModuleDict({"network": network}), model_sampling=Sampling(flow))
        self.model.model_type, self.model.model_config = Kind(2 - flow), SimpleNamespace(unet_config={})
        self.model_options, self.wrappers = {"transformer_options": {}}, {}

    def clone(self):
        clone = copy.copy(self)
        clone.model_options, clone.wrappers = _copied(self.model_options), _copied(self.wrappers)
        return clone

    def get_model_object(self, name):
        return getattr(self.model, name)

    def get_wrappers(self, hook, key):
        return self.wrappers.get(hook, {}).get(key, [])

    def add_wrapper_with_key(self, hook, key, wrapper):
        self.wrappers.setdefault(hook, {}).setdefault(key, []).append(wrapper)

    def remove_wrappers_with_key(self, hook, key):
        self.wrappers.get(hook, {}).pop(key, None)


class CFGGuider:
    def __init__(self, model, cfg=1.0, **prompts):
        self.model_patcher, self.inner_model, self.cfg, self.prompts = model, model.model, cfg, prompts

    def __call__(self, x, sigma, model_options, seed=None):
        return _through("predict_noise", self.model_options, self, self.predict_noise)(x, sigma, model_options, seed)

    def predict_noise(self, x, sigma, options, seed):
        both = self.cfg != 1 or options.get("disable_cfg1_optimization")
        conds = [self.conds["positive"], self.conds.get("negative") if both else None]
        outputs = [self.inner_model.denoise(x, sigma, cond) for cond in conds]
        facts = {"input": x, "sigma": sigma, "cond_scale": self.cfg, "model_options": options}
        for function in options.get("sampler_pre_cfg_function", ()):
            outputs = function(facts | {"conds": conds, "conds_out": outputs})
        cond, uncond = outputs
        facts |= {"cond_denoised": cond, "uncond_denoised": uncond}
        if function := options.get("sampler_cfg_function"):
            guided = x - function(facts | {"cond": x - cond, "uncond": x - uncond})
        else:
            guided = uncond + self.cfg * (cond - uncond)
        for function in options.get("sampler_post_cfg_function", ()):
            guided = function(facts | {"denoised": guided, "cond": conds[0], "uncond": conds[1]})
        return guided

    def _cond(self, tokens, options):
        ends = {f"timestep_{end}": options.get(f"{end}_percent") for end in ("start", "end")}
        to_sigma = self.inner_model.model_sampling.percent_to_sigma
        if control := options.get("control"):
            control.timestep_range = [*map(to_sigma, control.shares)]
        return options | {"cross_attn": tokens} | {k: to_sigma(v) for k, v in ends.items() if v is not None}

    def sample(self, noise, latent, sampler, sigmas, denoise_mask=None, callback=None, seed=None):
        self.conds = {name: [self._cond(*each) for each in prompts] for name, prompts in self.prompts.items()}
        self.model_options = _copied(self.model_patcher.model_options)
        self.model_options["transformer_options"]["wrappers"] = _copied(self.model_patcher.wrappers)

        def inner(noise, latent, sampler, sigmas):
            extra = {"model_options": _copied(self.model_options), "seed": seed}
            sample = _through("sampler_sample", self.model_options, sampler, sampler.sample)
            return sample(self, sigmas, extra, callback, noise, latent, denoise_mask, True)

        if not len(sigmas):
            return latent
        return _through("outer_sample", self.model_options, self, inner)(noise, latent, sampler, sigmas)


class Sampler:
    def __init__(self, sampler_name):
        self.sampler_function, self.extra_options = SAMPLERS[sampler_name], {}

    def sample(self, guider, sigmas, extra_args, callback, noise, latent, mask, quiet):
        sampling = guider.inner_model.model_sampling

        def model(x, sigma, **extra):
            if mask is None:
                return guider(x, sigma, **extra)
            return latent.lerp(
                guider(sampling.noise_scaling(sigma[0], noise, latent).lerp(x, mask), sigma, **extra), mask
            )

        def show(state):
            return callback and callback(state["i"], state["denoised"], state["x"], len(sigmas) - 1)

        model.inner_model, first = guider, sampling.noise_scaling(sigmas[0], noise, latent)
        return self.sampler_function(model, first, sigmas, extra_args, show, quiet) / (1 - sampling.flow * sigmas[-1])


def _noise(seed, latent):
    return torch.randn(latent["samples"].shape, generator=torch.Generator().manual_seed(seed))


def _custom(noise, guider, sampler, sigmas, latent_image, added=1):
    latents = added * _noise(noise, latent_image), latent_image["samples"]
    return {"samples": guider.sample(*latents, sampler, sigmas, latent_image.get("noise_mask"), seed=noise)}


def _sigmas(model, scheduler, steps, denoise):
    return model.model.model_sampling.sigmas(int(steps / denoise))[-steps - 1 :] if denoise else torch.zeros(0)


def _ksampler(
    model, seed, steps, sampler_name, scheduler, latent_image, denoise, part=slice(None), added=1, **guidance
):
    sigmas = _sigmas(model, scheduler, steps, denoise)[part]
    return _custom(seed, CFGGuider(model, **guidance), Sampler(sampler_name), sigmas, latent_image, added)


def _advanced(add_noise, noise_seed, start_at_step, end_at_step, return_with_leftover_noise, **others):
    part = slice(start_at_step, end_at_step + 1)
    return _ksampler(seed=noise_seed, denoise=1, part=part, added=add_noise == "enable", **others)


def _ranged(conditioning, start, end):
    return [[tokens, options | {"start_percent": start, "end_percent": end}] for tokens, options in conditioning]


def _cached(model, **_):
    (clone := model.clone()).model_options["transformer_options"]["easycache"] = object()
    return clone


NODES = {
    "KSampler": _ksampler,
    "KSamplerAdvanced": _advanced,
    "SamplerCustomAdvanced": _custom,
    "RandomNoise": lambda noise_seed: noise_seed,
    "CFGGuider": CFGGuider,
    "BasicGuider": lambda model, conditioning: CFGGuider(model, positive=conditioning),
    "KSamplerSelect": Sampler,
    "BasicScheduler": _sigmas,
    "ConditioningSetTimestepRange": _ranged,
    "EasyCache": _cached,
}


class StandIn:
    model, samplers, schedulers = Patcher, tuple(SAMPLERS), ("simple",)

    class Interrupted(BaseException):
        pass

    def __init__(self):
        self.asked_to_stop = False
        self.folder_paths = mock.Mock(models_dir="models", get_folder_paths=lambda kind: [])
        management = SimpleNamespace(throw_exception_if_processing_interrupted=self._stop_if_asked)
        modules = {"folder_paths": self.folder_paths, "comfy": SimpleNamespace(model_management=management)}
        spec = importlib.util.spec_from_file_location("fastguide_pack", PACK / "__init__.py")
        modules |= {"comfy.model_management": management, spec.name: (pack := importlib.util.module_from_spec(spec))}
        displaced = {name: sys.modules.pop(name) for name in modules if name in sys.modules}
        sys.modules.update(modules)
        spec.loader.exec_module(pack)
        for name in (*modules, f"{spec.name}.nodes"):
            del sys.modules[name]
        sys.modules.update(displaced)
        self.nodes = pack.NODE_CLASS_MAPPINGS

    def interrupt(self):
        self.asked_to_stop = True

    def _stop_if_asked(self):
        if self.asked_to_stop:
            self.asked_to_stop = False
            raise self.Interrupted

    def __call__(self, name, /, **inputs):
        with torch.inference_mode():
            return NODES[name](**inputs) if name in NODES else self.nodes[name]().patch(**inputs)[0]

    def controlled(self, positive, hint, start, end):
        control = SimpleNamespace(hint=hint, shares=(start, end))
        return [[tokens, options | {"control": control}] for tokens, options in positive]
