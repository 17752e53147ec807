"""A learned schedule's weights along a stock call, found without `fg.guide` and without the model's own arguments."""

import inspect

import torch

from tests.pipelines import zoo
from tests.reference import stats64


def embedding(case):
    """What the schedule is to see of the prompts: the pooled embedding, or else the mean of their real tokens."""
    pipe, given, name = case.pipe, case.options, type(case.pipe).__name__
    if "prompt" in given:
        prompts, length = list(given["prompt"]), {"max_sequence_length": given["max_sequence_length"]}
        if name in ("StableDiffusion3Pipeline", "FluxPipeline"):
            return (
                pipe.encode_prompt(prompts, None, None, **length)[2]
                if "3" in name
                else pipe.encode_prompt(prompts, **length)[1]
            )
        if name == "ZImagePipeline":
            return torch.stack([tokens.mean(0) for tokens in pipe.encode_prompt(prompts, **length)[0]])
        if name == "SanaPipeline":
            length["complex_human_instruction"] = (
                inspect.signature(pipe.__call__).parameters["complex_human_instruction"].default
            )
        tokens, mask, *_ = pipe.encode_prompt(prompts, **length)
        mask = tokens.any(-1) if name == "WanPipeline" else mask
    elif "pooled_prompt_embeds" in given:
        return given["pooled_prompt_embeds"]
    else:
        tokens, mask = given["prompt_embeds"], given.get("prompt_embeds_mask", given.get("prompt_attention_mask"))
    mask = torch.ones(tokens.shape[:2]) if mask is None else mask
    return (tokens * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def _seen(case, weights):
    """The state, the prediction and the difference that the CFG line scaled, at the last of these weights' steps."""
    scheduler, seen, step, deltas = case.pipe.scheduler, [], case.pipe.scheduler.step, []
    scheduler.step = lambda output, t, x, **options: seen.append((x, output)) or step(output, t, x, **options)
    zoo.stock_with(case, [*weights, *[0.0] * (zoo.STEPS - len(weights))], deltas)
    del scheduler.step
    x, prediction = seen[len(weights) - 1]
    delta = torch.stack(deltas).reshape(zoo.STEPS, len(x), -1)[len(weights) - 1]
    return x, prediction, delta[:, : x[0].numel()].reshape(x.shape)  # the rest is Sana's variance


@torch.no_grad()
def learned_weights(case, schedule):
    """At weight 0 the scheduler gets the conditional velocity. A small weight shows the difference's sign."""
    bound, weights = schedule.bind(embedding(case)), []
    for index in range(zoo.STEPS):
        x, cond, delta = _seen(case, [*weights, 0.0])
        delta = delta * ((_seen(case, [*weights, 0.1])[1] - cond) * delta).sum().sign()
        s, t = (1 - case.pipe.scheduler.sigmas[index : index + 2]).tolist()
        weights.append(bound.weight(x, stats64(x, -cond, delta - cond, s, t).float()))
    return weights
