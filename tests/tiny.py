"""The real pipeline classes with tiny random weights, and a word-level tokenizer that needs no download."""

import diffusers as d
import numpy as np
import torch
import transformers as tf
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = ["<pad>", "<unk>", "a", "red", "green", "blue", "cat", "dog", "on", "the", "moon", "blurry", "<end>"]
SIZE, LENGTH, WIDTH = 32, 12, 16
IMAGE_FAMILIES = ["sd3", "flux", "qwen", "z-image", "sana"]
FAMILIES = [*IMAGE_FAMILIES, "wan", "wan2.2"]


def tokenizer():
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    template = "{{ messages[0].content }} moon"
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", unk_token="<unk>", model_max_length=LENGTH, chat_template=template
    )


def _language(config, **options):
    sizes = {"hidden_size": WIDTH, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    return config(vocab_size=len(WORDS), bos_token_id=1, eos_token_id=2, pad_token_id=0, **sizes | options)


def _clip(kind, width=WIDTH):
    return kind(_language(tf.CLIPTextConfig, hidden_size=width, projection_dim=width))


def _t5(kind=tf.T5EncoderModel, config=tf.T5Config):
    return kind(config(vocab_size=len(WORDS), d_model=WIDTH, d_kv=4, d_ff=16, num_layers=1, num_heads=2))


def vae(channels=4):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 3, "up_block_types": ["UpDecoderBlock2D"] * 3}
    return d.AutoencoderKL(
        block_out_channels=(4, 4, 4),
        latent_channels=channels,
        norm_num_groups=1,
        sample_size=SIZE,
        shift_factor=0.1,
        scaling_factor=1.5,
        **blocks,
    )


def _video_vae(kind):
    statistics = {"latents_mean": [0.1, 0.2, 0.3, 0.4], "latents_std": [1.0, 2.0, 0.5, 1.5]}
    if kind is d.AutoencoderKLQwenImage:
        return kind(base_dim=4, z_dim=4, dim_mult=[1, 1], num_res_blocks=1, temperal_downsample=[False], **statistics)
    return kind(base_dim=4, z_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1, **statistics)


def _sd3():
    transformer = d.SD3Transformer2DModel(
        sample_size=8, in_channels=16, out_channels=16, num_layers=2, attention_head_dim=8, num_attention_heads=2,
        joint_attention_dim=WIDTH, caption_projection_dim=16, pooled_projection_dim=16, pos_embed_max_size=16,
    )  # fmt: skip
    first, second = (_clip(tf.CLIPTextModelWithProjection, 8) for _ in range(2))
    scheduler = d.FlowMatchEulerDiscreteScheduler(shift=3.0)
    return d.StableDiffusion3Pipeline(
        transformer, scheduler, vae(16), first, tokenizer(), second, tokenizer(), _t5(), tokenizer()
    )


def _flux():
    transformer = d.FluxTransformer2DModel(
        in_channels=16, num_layers=1, num_single_layers=1, attention_head_dim=8, num_attention_heads=2,
        joint_attention_dim=WIDTH, pooled_projection_dim=WIDTH, axes_dims_rope=(2, 2, 4), guidance_embeds=True,
    )  # fmt: skip
    scheduler = d.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    return d.FluxPipeline(scheduler, vae(), _clip(tf.CLIPTextModel), tokenizer(), _t5(), tokenizer(), transformer)


def _qwen():
    transformer = d.QwenImageTransformer2DModel(
        in_channels=16, out_channels=4, num_layers=1, attention_head_dim=8, num_attention_heads=2,
        joint_attention_dim=WIDTH, axes_dims_rope=(2, 2, 4),
    )  # fmt: skip
    encoder = tf.Qwen2Model(_language(tf.Qwen2Config, num_key_value_heads=2))
    vae, scheduler = _video_vae(d.AutoencoderKLQwenImage), d.FlowMatchEulerDiscreteScheduler()
    return d.QwenImagePipeline(scheduler, vae, encoder, tokenizer(), transformer)


def _z_image():
    transformer = d.ZImageTransformer2DModel(
        in_channels=4, dim=16, n_layers=1, n_refiner_layers=1, n_heads=2, n_kv_heads=2, cap_feat_dim=WIDTH,
        axes_dims=[2, 2, 4], axes_lens=[256, 32, 32],
    )  # fmt: skip
    for token in (transformer.x_pad_token, transformer.cap_pad_token):
        token.detach().normal_()
    encoder = tf.Qwen3Model(_language(tf.Qwen3Config, num_key_value_heads=2, head_dim=8, initializer_range=1.0))
    return d.ZImagePipeline(d.FlowMatchEulerDiscreteScheduler(), vae(), encoder, tokenizer(), transformer)


def _sana():
    transformer = d.SanaTransformer2DModel(
        in_channels=4, out_channels=8, num_attention_heads=2, attention_head_dim=4, num_layers=1, sample_size=16,
        num_cross_attention_heads=2, cross_attention_head_dim=4, cross_attention_dim=8, caption_channels=WIDTH,
    )  # fmt: skip
    halves = {"block_out_channels": (8, 8), "layers_per_block": (1, 1), "qkv_multiscales": ((), ())}
    sides = {f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in halves.items()}
    vae = d.AutoencoderDC(latent_channels=4, attention_head_dim=2, scaling_factor=0.4, **sides)
    encoder = tf.Gemma2Model(_language(tf.Gemma2Config, num_key_value_heads=2, head_dim=8))
    scheduler = d.DPMSolverMultistepScheduler(use_flow_sigmas=True, prediction_type="flow_prediction", flow_shift=3.0)
    return d.SanaPipeline(tokenizer(), encoder, vae, transformer, scheduler)


def _wan(second=False):
    def transformer():
        sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "freq_dim": 16, "ffn_dim": 16, "num_layers": 1}
        return d.WanTransformer3DModel(in_channels=4, out_channels=4, text_dim=WIDTH, rope_max_seq_len=32, **sizes)

    scheduler = d.UniPCMultistepScheduler(use_flow_sigmas=True, prediction_type="flow_prediction", flow_shift=3.0)
    extra = {"transformer_2": transformer(), "boundary_ratio": 0.8} if second else {}
    encoder = _t5(tf.UMT5EncoderModel, tf.UMT5Config)
    return d.WanPipeline(tokenizer(), encoder, _video_vae(d.AutoencoderKLWan), scheduler, transformer(), **extra)


def pipeline(family):
    torch.manual_seed(0)
    makers = [_sd3, _flux, _qwen, _z_image, _sana, _wan, lambda: _wan(second=True)]
    return ready(makers[FAMILIES.index(family)]())


def ready(pipe):
    for part in pipe.components.values():
        if isinstance(part, torch.nn.Module):
            part.eval()
    pipe.set_progress_bar_config(disable=True)
    return pipe


def stock_scale(family, omega):
    """The options under which the stock pipeline guides with `omega`."""
    name = "true_cfg_scale" if family in ("flux", "qwen") else "guidance_scale"
    return {name: omega if family == "z-image" else omega + 1}


def call(pipe, prompts=("a red cat", "a blue dog on the moon"), seeds=None, **options):
    """Final latents, with a seed for each sample."""
    count = len(prompts) * options.get("num_images_per_prompt", options.get("num_videos_per_prompt", 1))
    defaults = {"height": SIZE, "width": SIZE, "num_inference_steps": 4, "max_sequence_length": LENGTH}
    defaults |= {"negative_prompt": ["blurry"] * len(prompts), "output_type": "latent", "return_dict": False}
    defaults["generator"] = [torch.Generator().manual_seed(seed) for seed in seeds or range(count)]
    name = type(pipe).__name__
    defaults |= (
        {"use_resolution_binning": False} if "Sana" in name else {"num_frames": 5} if name == "WanPipeline" else {}
    )
    return pipe(
        prompt=list(prompts), **{key: value for key, value in (defaults | options).items() if value is not None}
    )[0]


def picture(seed, size=(24, 20)):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(4, 4, 3), dtype=np.uint8)).resize(size)


def write_dataset(folder, count=24):
    folder.mkdir(parents=True, exist_ok=True)
    for i in range(count):
        picture(i).save(folder / f"{i:03}.png")
        (folder / f"{i:03}.txt").write_text(f"a {WORDS[3 + i % 3]} {WORDS[6 + i % 2]}" + " on the moon" * (i % 4 == 0))
    return folder


def write_judge(folder):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 56, "patch_size": 14}
    tf.Dinov2Model(tf.Dinov2Config(**sizes)).save_pretrained(folder)
    tf.BitImageProcessor().save_pretrained(folder)
    return folder
