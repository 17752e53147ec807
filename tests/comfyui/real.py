"""A checkout of ComfyUI in this process, with any network as its model. The benchmark uses it too."""

import asyncio
import importlib
import os
import sys
from pathlib import Path

import torch
from torch import nn

PACK = Path(__file__).parents[2] / "comfyui"
CHECKOUT = Path(os.environ["COMFYUI"]).resolve() if os.environ.get("COMFYUI") else None
EXTRAS = "custom_sampler easycache model_advanced cfg apg hooks torch_compile context_windows perpneg".split()  # noqa: SIM905


class Adapted(nn.Module):
    """`network(x, sigma, context, control)` as a `diffusion_model`, with the hook that EasyCache needs."""

    dtype = torch.float32

    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, x, t, context=None, control=None, transformer_options=None, **_):
        from comfy.patcher_extension import WrapperExecutor, get_all_wrappers

        x = x.clone()  # as a cast to half precision would. EasyCache writes to it, which would ruin a flow's state.
        wrappers = get_all_wrappers("diffusion_model", transformer_options)
        return WrapperExecutor.new_executor(self._run, wrappers).execute(x, context, control, transformer_options)

    def _run(self, x, context, control, transformer_options):
        return self.network(x, float(transformer_options["sigmas"][0]), context, control)


def patcher_of(network, flow=True, channels=4, **sampling):
    """A `ModelPatcher` around a network that predicts a flow, by default at a shift of 3, or else the noise."""
    from comfy import model_base, model_patcher, supported_models_base

    config = supported_models_base.BASE({"disable_unet_model_creation": True})
    config.sampling_settings = {"shift": 3.0} | sampling
    config.latent_format.latent_channels = channels
    config.latent_format.latent_rgb_factors = torch.eye(channels, 3).tolist()
    model = model_base.BaseModel(config, model_base.ModelType.FLOW if flow else model_base.ModelType.EPS)
    model.diffusion_model = Adapted(network)
    return model_patcher.ModelPatcher(model, torch.device("cpu"), torch.device("cpu"))


class Real:
    model = staticmethod(patcher_of)

    def __init__(self):
        sys.path.insert(0, str(CHECKOUT))
        importlib.import_module("comfy.cli_args").args.cpu = True
        importlib.import_module("utils")  # before some versions put comfy/, with a module of this name, on the path
        nodes = importlib.import_module("nodes")
        for path in (*(CHECKOUT / f"comfy_extras/nodes_{name}.py" for name in EXTRAS), PACK):
            assert asyncio.run(nodes.load_custom_node(str(path))), path
        self.nodes, self.version = nodes.NODE_CLASS_MAPPINGS, importlib.import_module("comfyui_version").__version__
        self.folder_paths, self.interrupt = nodes.folder_paths, nodes.interrupt_processing
        self.Interrupted = nodes.comfy.model_management.InterruptProcessingException
        self.samplers, self.schedulers = nodes.comfy.samplers.SAMPLER_NAMES, nodes.comfy.samplers.SCHEDULER_NAMES
        nodes.comfy.utils.set_progress_bar_enabled(False)

    def __call__(self, name, /, **inputs):
        """A node's first output."""
        kind = self.nodes[name]
        with torch.inference_mode():
            return getattr(kind(), kind.FUNCTION)(**inputs)[0]

    def controlled(self, positive, hint, start, end):
        """`positive` with a ControlNet that hands the network `hint` between two shares of the run."""
        from comfy.controlnet import ControlBase

        class Control(ControlBase):
            def get_control(self, x, t, *_):
                return hint if self.timestep_range[0] >= t[0] >= self.timestep_range[1] else None

            def copy(self):
                return Control()

        span = {"start_percent": start, "end_percent": end}
        return self(
            "ControlNetApplyAdvanced",
            **{"positive": positive, "negative": [], "control_net": Control(), "image": hint, "strength": 1.0} | span,
        )
