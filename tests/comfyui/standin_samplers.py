"""The stand-in's samplers, one of each kind, from their equations. The state is `alpha * data + sigma * noise`."""

import itertools

import torch


def _alpha(model, sigma):
    sampling = model.inner_model.model_patcher.get_model_object("model_sampling")
    return sampling.noise_scaling(sigma, torch.zeros(()), torch.ones(()))


def _sampler(step):
    """From `step(denoise, alpha, x, denoised, sigma, following, generator)`, which gives the next state."""

    def sample(model, x, sigmas, extra_args, callback, disable):
        def denoise(state, sigma):
            return model(state, sigma * torch.ones(len(state)), **extra_args)

        generator = torch.Generator().manual_seed(extra_args["seed"] + 1)
        for index, (sigma, following) in enumerate(itertools.pairwise(sigmas)):
            denoised = denoise(x, sigma)
            if callback:
                callback({"i": index, "x": x, "denoised": denoised})
            arguments = denoise, lambda level: _alpha(model, level), x, denoised, sigma, following, generator
            x = step(*arguments) if following > 0 else denoised
        return x

    return sample


@_sampler
def euler(denoise, alpha, x, denoised, sigma, following, generator):
    return denoised.lerp(x, following / sigma)


@_sampler
def heun(denoise, alpha, x, denoised, sigma, following, generator):
    guess = denoised.lerp(x, following / sigma)
    slopes = (x - denoised) / sigma + (guess - denoise(guess, following)) / following
    return x + (following - sigma) * slopes / 2


@_sampler
def euler_ancestral(denoise, alpha, x, denoised, sigma, following, generator):
    kept = following * alpha(sigma) / (sigma * alpha(following))
    old, new = (x - alpha(sigma) * denoised) / sigma, torch.randn(x.shape, generator=generator)
    return alpha(following) * denoised + following * (kept * old + (1 - kept**2).sqrt() * new)


@_sampler
def dpm_adaptive(denoise, alpha, x, denoised, sigma, following, generator):
    """It looks again at a sigma that depends on the latents."""
    between = following.lerp(sigma, denoised.abs().mean().sigmoid())
    return denoise(denoised.lerp(x, between / sigma), between).lerp(x, following / sigma)


def euler_cfg_pp(model, x, sigmas, extra_args, callback, disable):
    seen = {}

    def look(arguments):
        seen.update(arguments)
        return arguments["denoised"]

    def step(denoise, alpha, x, denoised, sigma, following, generator):
        return alpha(following) * denoised + following / sigma * (x - alpha(sigma) * seen["uncond_denoised"])

    options = extra_args["model_options"]
    functions = [*options.get("sampler_post_cfg_function", ()), look]
    options = options | {"sampler_post_cfg_function": functions, "disable_cfg1_optimization": True}
    return _sampler(step)(model, x, sigmas, extra_args | {"model_options": options}, callback, disable)


SAMPLERS = {
    "euler": euler,
    "heun": heun,
    "euler_ancestral": euler_ancestral,
    "euler_cfg_pp": euler_cfg_pp,
    "dpm_adaptive": dpm_adaptive,
}
