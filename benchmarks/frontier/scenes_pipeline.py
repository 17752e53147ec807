"""Trains a small Stable Diffusion 3 pipeline on the scenes. It never sees the held-out combinations."""

import torch
from diffusers import AutoencoderTiny, FlowMatchEulerDiscreteScheduler, SD3Transformer2DModel, StableDiffusion3Pipeline
from transformers import CLIPTextConfig, CLIPTextModelWithProjection

from benchmarks.frontier import scenes
from examples.fashion_pipeline import clip_text_encoder, train_transformer, train_vae, write_folder
from fastguide.workflows.backbone import Backbone

CLIP_TOKENS, T5_TOKENS = 15, 1  # there is no T5, so its tokens are zeros
WIDTH, SECOND_WIDTH = 64, 8


def text_encoders():
    """OpenAI's CLIP ViT-B/32 with its output left as it is, and a blank where the pipeline wants a second one."""
    tower, tokenizer = clip_text_encoder()
    tokenizer.model_max_length = CLIP_TOKENS
    first = CLIPTextModelWithProjection(tower.config)
    first.text_model.load_state_dict(getattr(tower, "text_model", tower).state_dict())
    torch.nn.init.eye_(first.text_projection.weight)
    sizes = dict.fromkeys(("hidden_size", "intermediate_size", "projection_dim"), SECOND_WIDTH)
    second = CLIPTextModelWithProjection(CLIPTextConfig(num_hidden_layers=1, num_attention_heads=1, **sizes))
    torch.nn.init.zeros_(second.text_projection.weight)
    return first.eval(), tokenizer, second.eval(), tokenizer


def build(folder, fashion, device):
    """Writes `pipeline/`, and captioned images in `train/`."""
    data = scenes.compose(fashion, ~scenes.HELD_OUT, 12_000)
    write_folder(data, scenes.CAPTIONS, 4000, folder / "train")
    transformer = SD3Transformer2DModel(
        sample_size=8, pos_embed_max_size=4, in_channels=8, out_channels=8, num_layers=3, num_attention_heads=2,
        attention_head_dim=WIDTH // 2, caption_projection_dim=WIDTH, joint_attention_dim=512 + SECOND_WIDTH,
        pooled_projection_dim=512 + SECOND_WIDTH,
    )  # fmt: skip
    vae = AutoencoderTiny(  # 32x32 pixels to 8x8x8 latents
        encoder_block_out_channels=(16,) * 3, num_encoder_blocks=(0, 1, 1), latent_channels=8,
        decoder_block_out_channels=(16,) * 3, num_decoder_blocks=(1, 1, 0),
    )  # fmt: skip
    encoders, vae = text_encoders(), train_vae(vae.to(memory_format=torch.channels_last), data, 2000)
    pipe = StableDiffusion3Pipeline(transformer, FlowMatchEulerDiscreteScheduler(), vae, *encoders, None, None)
    train_transformer(Backbone(pipe.to(device), device, text_length=T5_TOKENS), data, scenes.CAPTIONS, 7000)
    vae.to(memory_format=torch.contiguous_format)
    pipe.save_pretrained(folder / "pipeline")
