"""The denoiser's own activations as features of a latent, which needs no VAE and no second model."""

import contextlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastguide.sampling.flow import is_compiled
from fastguide.workflows.backbone import Backbone
from fastguide.workflows.placement import is_offloaded

TIME = 0.8  # a denoiser knows most about a picture when a little noise is left to remove
GRID = 2  # the tokens are averaged over GRID x GRID regions, which keeps where things are
BLOCK_LISTS = ("transformer_blocks", "single_transformer_blocks", "layers")  # in the order in which they run


def activations(backbone: Backbone, negative: Any, latents: Tensor) -> Tensor:
    """[B, C, H, W] -> [B, D], with a gradient: the image tokens half way through the denoiser, normalised and pooled.

    The denoiser gets the negative prompt and one fixed noise, so the result depends on the latent alone.
    """
    model, side, found = backbone.pipe.transformer, latents.shape[-1] // backbone.patch, []
    blocks = [block for name in BLOCK_LISTS for block in getattr(model, name, ())]

    def keep(_: Any, inputs: Any, output: Any) -> Any:
        """A block returns (text, image) tokens, or one sequence that starts with the image's."""
        tokens = (output if isinstance(output, Tensor) else output[-1])[:, : side**2].float()
        grid = F.layer_norm(tokens, tokens.shape[-1:]).mT.unflatten(2, (side, side))
        found.append(F.adaptive_avg_pool2d(grid, GRID).flatten(1))
        # The later blocks then keep nothing for the backward pass.
        return output.detach() if isinstance(output, Tensor) else tuple(o if o is None else o.detach() for o in output)

    noise = torch.randn(latents.shape[1:], generator=torch.Generator().manual_seed(0)).to(latents)
    prompts = {name: value.expand(len(latents), *value.shape) for name, value in negative.items()}
    with contextlib.ExitStack() as stack:
        stack.enter_context(blocks[(len(blocks) - 1) // 2].register_forward_hook(keep))
        if is_compiled(model):  # its graph would not call a new hook
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if is_offloaded(model):  # or the backward pass would hold on to the weights on the device
            stack.enter_context(torch.autograd.graph.save_on_cpu())
        backbone.velocity(noise.lerp(latents, TIME), latents.new_full((len(latents),), TIME), prompts)
    return torch.cat(found)
