"""Tiny random pipelines of many classes, each with a call of two prompts. Most are given embeddings, not texts."""

import functools
import inspect
from typing import Any, NamedTuple
from unittest import mock

import diffusers as d
import torch

import fastguide as fg
from tests import tiny
from tests.tiny import SIZE, WIDTH

STEPS, TOKENS = 4, 4  # as many tokens as a doubled batch has samples, so that the two can be confused
HEADS = {"attention_head_dim": 8, "num_attention_heads": 2, "num_layers": 1}
FLUX = HEADS | {"in_channels": 16, "num_single_layers": 1, "joint_attention_dim": WIDTH, "axes_dims_rope": (2, 2, 4)}


class Case(NamedTuple):
    pipe: Any
    options: dict

    @property
    def scale(self):
        names = inspect.signature(self.pipe.__call__).parameters
        return "true_cfg_scale" if "true_cfg_scale" in names else "guidance_scale"

    @property
    def offset(self):
        """The pipeline's scale, less omega."""
        return 0 if type(self.pipe).__name__.startswith(("ZImage", "Cosmos")) else 1

    def __call__(self, **options):
        torch.manual_seed(0)
        defaults = {"num_inference_steps": STEPS, "output_type": "latent", "return_dict": False}
        defaults |= {name: list(value) if type(value) is list else value for name, value in self.options.items()}
        return self.pipe(**defaults | {"generator": torch.Generator().manual_seed(0)} | options)[0]


def assembled(kind, **parts):
    needed = [p.name for p in inspect.signature(kind).parameters.values() if p.default is p.empty]
    return kind(**dict.fromkeys(needed) | {"scheduler": d.FlowMatchEulerDiscreteScheduler(shift=3.0)} | parts)


def embeddings(pooled=None, mask=None, width=WIDTH, size=SIZE):
    options = {"height": size, "width": size}
    for sign in ("", "negative_"):
        options[f"{sign}prompt_embeds"] = torch.randn(2, TOKENS, width)
        options |= {f"{sign}pooled_prompt_embeds": torch.randn(2, pooled)} if pooled else {}
        options |= {sign + mask: torch.tensor([[1, 1, 1, 1], [1, 1, 1, 0]]).bool()} if mask else {}
    return options


def awake(model):
    """A new ControlNet's outputs are zero."""
    for weight in model.parameters():
        if not weight.any():
            weight.detach().normal_(std=0.2)
    return model


def _unet(**options):
    return d.UNet2DConditionModel(
        sample_size=8, block_out_channels=(8, 8), layers_per_block=1, norm_num_groups=2, cross_attention_dim=WIDTH,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"), up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=2, **options,
    )  # fmt: skip


def _sd(kind=d.StableDiffusionPipeline, prediction="epsilon", **options):
    scheduler = d.DDIMScheduler(steps_offset=1, clip_sample=False, prediction_type=prediction)
    pipe = assembled(kind, unet=_unet(), vae=tiny.vae(), scheduler=scheduler, requires_safety_checker=False)
    return pipe, embeddings() | options


def _sdxl(kind=d.StableDiffusionXLPipeline, **options):
    unet = _unet(addition_embed_type="text_time", addition_time_embed_dim=2, projection_class_embeddings_input_dim=20)
    parts = {"unet": unet, "vae": tiny.vae(), "scheduler": d.EulerDiscreteScheduler(), "add_watermarker": False}
    if "ControlNet" in kind.__name__:
        parts["controlnet"] = awake(d.ControlNetModel.from_unet(unet, conditioning_embedding_out_channels=(4, 4, 4)))
        options["image"] = tiny.picture(0)
    return assembled(kind, **parts), embeddings(pooled=8) | options


def _flux(kind, **options):
    parts = {"transformer": d.FluxTransformer2DModel(pooled_projection_dim=8, **FLUX), "vae": tiny.vae()}
    if "ControlNet" in kind.__name__:
        parts["controlnet"] = awake(d.FluxControlNetModel(pooled_projection_dim=8, **FLUX))
    return assembled(kind, **parts), embeddings(pooled=8) | options


def _klein():
    model = d.Flux2Transformer2DModel(**FLUX | {"axes_dims_rope": (2, 2, 2, 2), "guidance_embeds": False})
    vae = d.AutoencoderKLFlux2(block_out_channels=(4, 4, 4, 4), latent_channels=4, norm_num_groups=1)
    return assembled(d.Flux2KleinPipeline, transformer=model, vae=vae), embeddings()


class _SmallEdit(d.QwenImageEditPipeline):
    """Stock resizes every image to a megapixel."""

    @functools.wraps(d.QwenImageEditPipeline.__call__)
    def __call__(self, *args, **kwargs):
        with mock.patch(f"{d.QwenImageEditPipeline.__module__}.calculate_dimensions", return_value=(16, 16, None)):
            return super().__call__(*args, **kwargs)


def _qwen_edit():
    base = tiny.pipeline("qwen")
    options = embeddings(mask="prompt_embeds_mask", size=16) | {"image": tiny.picture(0)}
    return assembled(_SmallEdit, transformer=base.transformer, vae=base.vae), options


def _chroma():
    model = d.ChromaTransformer2DModel(approximator_hidden_dim=8, approximator_layers=1, **FLUX)
    return assembled(d.ChromaPipeline, transformer=model), embeddings(mask="prompt_attention_mask")


def _hunyuan_video():
    model = d.HunyuanVideoTransformer3DModel(
        in_channels=4, out_channels=4, num_single_layers=1, num_refiner_layers=1, text_embed_dim=WIDTH,
        pooled_projection_dim=8, rope_axes_dim=(2, 2, 4), **HEADS,
    )  # fmt: skip
    options = embeddings(pooled=8, mask="prompt_attention_mask") | {"num_frames": 5}
    return assembled(d.HunyuanVideoPipeline, transformer=model), options


def _ltx():
    model = d.LTXVideoTransformer3DModel(4, 4, cross_attention_dim=16, caption_channels=WIDTH, **HEADS)
    options = embeddings(mask="prompt_attention_mask", size=96) | {"num_frames": 9}
    return assembled(d.LTXPipeline, transformer=model), options


def _cogvideox():
    model = d.CogVideoXTransformer3DModel(
        2, 16, 4, 4, time_embed_dim=4, text_embed_dim=WIDTH, num_layers=1, sample_width=4, sample_height=4,
        sample_frames=5, max_text_seq_length=TOKENS, use_rotary_positional_embeddings=True,
    )  # fmt: skip
    scheduler = d.CogVideoXDPMScheduler(prediction_type="v_prediction", timestep_spacing="trailing")
    return assembled(d.CogVideoXPipeline, transformer=model, scheduler=scheduler), embeddings() | {"num_frames": 5}


def _hidream():
    model = d.HiDreamImageTransformer2DModel(
        2, 4, 4, num_single_layers=1, caption_channels=[WIDTH, WIDTH], text_emb_dim=8, axes_dims_rope=(4, 2, 2),
        max_resolution=(8, 8), llama_layers=(0, 1), **HEADS,
    )  # fmt: skip
    pipe, options = assembled(d.HiDreamImagePipeline, transformer=model, vae=tiny.vae()), embeddings(pooled=8)
    pipe.default_sample_size = 8
    for sign in ("", "negative_"):
        options[f"{sign}prompt_embeds_t5"] = options.pop(f"{sign}prompt_embeds")
        options[f"{sign}prompt_embeds_llama3"] = torch.randn(4, 2, TOKENS, WIDTH)
    return pipe, options


def _wan_vace():
    base = tiny.pipeline("wan")
    config = dict(base.transformer.config) | {"num_layers": 2, "vace_layers": [0], "vace_in_channels": 72}
    model = awake(d.WanVACETransformer3DModel.from_config(config))
    options = {name: value[:1] if torch.is_tensor(value) else value for name, value in embeddings().items()}
    options |= {"video": [tiny.picture(0)] * 5, "mask": [tiny.picture(1).convert("L")] * 5, "num_frames": 5}
    return assembled(d.WanVACEPipeline, transformer=model, vae=base.vae, scheduler=base.scheduler), options


def _stable_audio():
    model = d.StableAudioDiTModel(
        sample_size=3, in_channels=4, out_channels=4, num_key_value_attention_heads=2, cross_attention_dim=8,
        time_proj_dim=4, global_states_input_dim=16, cross_attention_input_dim=8, **HEADS,
    )  # fmt: skip
    parts = {
        "vae": d.AutoencoderOobleck(8, [1, 2], [1, 2], 4, 4, sampling_rate=4),
        "projection_model": d.StableAudioProjectionModel(WIDTH, 8, 0, 32),
        "scheduler": d.EDMDPMSolverMultistepScheduler(prediction_type="v_prediction"),
    }
    options = {name: value for name, value in embeddings(mask="attention_mask").items() if torch.is_tensor(value)}
    return assembled(d.StableAudioPipeline, transformer=model, **parts), options | {"return_dict": True}


def _lumina2():
    model = d.Lumina2Transformer2DModel(
        in_channels=4, hidden_size=16, num_layers=1, num_refiner_layers=1, num_attention_heads=2, num_kv_heads=2,
        multiple_of=8, axes_dim_rope=(4, 2, 2), cap_feat_dim=WIDTH,
    )  # fmt: skip
    return assembled(d.Lumina2Pipeline, transformer=awake(model)), embeddings(mask="prompt_attention_mask")


def _pixart():
    model = d.PixArtTransformer2DModel(
        in_channels=4, out_channels=8, sample_size=8, cross_attention_dim=16, caption_channels=WIDTH, **HEADS
    )
    pipe = assembled(
        d.PixArtSigmaPipeline, transformer=model, vae=tiny.vae(), scheduler=d.DPMSolverMultistepScheduler()
    )
    return pipe, embeddings(mask="prompt_attention_mask") | {"use_resolution_binning": False, "negative_prompt": None}


def _with_texts(family):
    options = {"prompt": ["a red cat", "a blue dog on the moon"], "negative_prompt": ["blurry"] * 2}
    options |= {"height": SIZE, "width": SIZE, "max_sequence_length": tiny.LENGTH}
    options |= {"use_resolution_binning": False} if family == "sana" else {"num_frames": 5} if "wan" in family else {}
    return tiny.pipeline(family), options


_partial = functools.partial
FLOWS = {
    "SD3": _partial(_with_texts, "sd3"),
    "Flux": _partial(_with_texts, "flux"),
    "Flux ControlNet": _partial(_flux, d.FluxControlNetPipeline, control_image=tiny.picture(0)),
    "Flux Kontext": _partial(_flux, d.FluxKontextPipeline, image=tiny.picture(0), max_area=SIZE**2, _auto_resize=False),
    "Flux 2 Klein": _klein,
    "Chroma": _chroma,
    "Qwen-Image": _partial(_with_texts, "qwen"),
    "Qwen-Image-Edit": _qwen_edit,
    "Z-Image": _partial(_with_texts, "z-image"),
    "HiDream": _hidream,
    "Lumina 2": _lumina2,
    "Sana": _partial(_with_texts, "sana"),
    "Wan 2.1": _partial(_with_texts, "wan"),
    "Wan 2.2": _partial(_with_texts, "wan2.2"),
    "Wan VACE": _wan_vace,
    "HunyuanVideo": _hunyuan_video,
    "LTX-Video": _ltx,
}
OTHERS = {
    "SD 1.5": _sd,
    "SD 2, v-prediction with guidance_rescale": _partial(_sd, prediction="v_prediction", guidance_rescale=0.7),
    "SD 1.5 image-to-image": _partial(
        _sd, d.StableDiffusionImg2ImgPipeline, image=torch.full((2, 4, 8, 8), 0.5), strength=0.5, num_inference_steps=8
    ),
    "SDXL": _sdxl,
    "SDXL ControlNet": _partial(_sdxl, d.StableDiffusionXLControlNetPipeline),
    "SDXL ControlNet, guess_mode": _partial(_sdxl, d.StableDiffusionXLControlNetPipeline, guess_mode=True),
    "PixArt-Sigma": _pixart,
    "CogVideoX": _cogvideox,
    "Stable Audio": _stable_audio,
}
ALL = FLOWS | OTHERS


def case(name):
    torch.manual_seed(0)
    pipe, options = ALL[name]()
    return Case(tiny.ready(pipe), options)


class Varying(float):
    """A scale with which a stock pipeline takes `scales[i]`, a number or one for each sample, at its step i."""

    def __new__(cls, scales, one_by_one=False, deltas=None):
        scale = super().__new__(cls, 2.0)
        scale.deltas = [] if deltas is None else deltas
        scale.left = [torch.as_tensor(value).reshape(-1) for value in scales]
        scale.left = [value for step in scale.left for value in step.expand(2)] if one_by_one else scale.left
        return scale

    def __mul__(self, delta):
        self.deltas.append(delta)
        return self.left.pop(0).reshape(-1, *[1] * (delta.ndim - 1)).to(delta.dtype) * delta


def stock_with(case, weights, deltas=None, **options):
    """The stock pipeline, with all its passes, at these weights for each step. `deltas` gets what it scales."""
    scale = Varying([weight + case.offset for weight in weights], "ZImage" in type(case.pipe).__name__, deltas)
    result = case(**{case.scale: scale} | options)
    assert not scale.left
    return result


def by_step(case, weights):
    """A schedule that gives the steps of this call `weights`."""
    with fg.guide(case.pipe, omega=1.0, record=True) as report:
        case()
    return dict(zip(report.times, weights, strict=True)).__getitem__


def count_samples(*models):
    """A list that gets the batch size of each call of these models."""
    seen = []

    def note(model, args, kwargs):
        seen.append(len(args[0] if args else kwargs["hidden_states"]))

    for model in models:
        model.register_forward_pre_hook(note, with_kwargs=True)
    return seen
