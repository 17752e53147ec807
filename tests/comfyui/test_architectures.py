"""ComfyUI's own model classes, made tiny and with random weights, of which the nodes know nothing."""

import pytest
import torch

from tests.comfyui.workflows import Result, common, distance, needs_checkout

pytestmark = needs_checkout
UNET = {"in_channels": 4, "out_channels": 4, "model_channels": 32, "image_size": 32, "channel_mult": [1]}
UNET |= {"num_res_blocks": [1], "transformer_depth": [1], "transformer_depth_output": [1, 1], "context_dim": 8}
UNET |= {"transformer_depth_middle": 1, "use_spatial_transformer": True, "legacy": False}
FLUX = {"image_model": "flux", "in_channels": 16, "out_channels": 16, "patch_size": 2, "vec_in_dim": 8, "theta": 10000}
FLUX |= {"context_in_dim": 8, "hidden_size": 32, "mlp_ratio": 1.0, "num_heads": 2, "depth": 1, "depth_single_blocks": 1}
FLUX |= {"axes_dim": [4, 6, 6], "qkv_bias": True, "guidance_embed": False}
WAN = {"image_model": "wan2.1", "model_type": "t2v", "dim": 24, "ffn_dim": 24, "text_dim": 8, "num_heads": 2}
WAN |= {"num_layers": 1}
MODELS = {
    "SD15": (UNET, (1, 4, 8, 8), "dpmpp_2m"),
    "Flux": (FLUX, (1, 16, 8, 8), "euler"),
    "WAN21_T2V": (WAN, (1, 16, 3, 8, 8), "uni_pc"),
}


def build(name, dtype):
    from comfy import model_patcher, supported_models
    from comfy.ldm.flux.model import FluxParams

    settings = MODELS[name][0] | {"dtype": dtype}
    settings |= {"txt_ids_dims": []} if name == "Flux" and "txt_ids_dims" in FluxParams.__annotations__ else {}
    model = getattr(supported_models, name)(settings).get_model({})
    for label, weight in model.named_parameters():
        weight.detach().normal_(0, weight[0].numel() ** -0.5 / 2 if weight.ndim > 1 else 0.1)
        weight.detach().add_("norm" in label and weight.ndim == 1 and not label.endswith("bias"))
    return model_patcher.ModelPatcher(model, torch.device("cpu"), torch.device("cpu"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", MODELS)
def test_both_nodes_on_a_model_of_comfyuis(comfy, said, name, dtype):
    guided = comfy("FastguideGuidance", model=build(name, dtype), omega=2.0)
    fast, (_, shape, sampler) = comfy("FastguideSpeed", model=guided), MODELS[name]

    def run(model, seed, steps=20):
        tokens = torch.randn(2, 1, 5, 8, generator=torch.manual_seed(seed))
        positive, negative = ([[each, {"pooled_output": each[:, 0]}]] for each in tokens)
        inputs = common(model, shape=shape, positive=positive, negative=negative, sampler_name=sampler, steps=steps)
        return Result(comfy("KSampler", seed=seed, **inputs)["samples"], 0)

    assert torch.equal(run(fast, 0).latents, run(guided, 0).latents)
    stock, result = run(guided, 1), run(fast, 1)
    assert "Estimated error" in said()
    assert distance(result, stock) < distance(run(guided, 1, steps=10), stock) / 2
