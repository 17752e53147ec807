"""Trains a small text-to-image model on Fashion-MNIST, and saves it as an ordinary Flux pipeline.

    apt-get install dataset-fashion-mnist
    python examples/fashion_pipeline.py runs/fashion

That writes `pipeline/`, and captioned images in `train/` and `test/`. The text encoders are real: OpenAI's CLIP
ViT-B/32 and T5-small. Fashion-MNIST and its labels are Zalando Research's (MIT licence). Each caption is a label's
name in a fixed sentence.
"""

import csv
import gzip
from pathlib import Path
from typing import Any

import click
import open_clip
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL, FlowMatchEulerDiscreteScheduler, FluxPipeline, FluxTransformer2DModel
from PIL import Image
from torch import Tensor, nn
from transformers import AutoTokenizer, CLIPTextConfig, CLIPTextModel, CLIPTokenizer, T5EncoderModel

from fastguide.demo.testbed import Images, fit
from fastguide.runtime.processes import default_device
from fastguide.workflows.backbone import Backbone
from fastguide.workflows.options import PAPER_NEGATIVE

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
CLASS_NAMES = (
    "a t-shirt", "trousers", "a pullover", "a dress", "a coat",
    "a sandal", "a shirt", "a sneaker", "a bag", "an ankle boot"
)  # fmt: skip
CAPTIONS = [f"a photo of {name}" for name in CLASS_NAMES]
TEXT_TOKENS = 10


def _read(path: Path, header_bytes: int) -> Tensor:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing: apt-get install dataset-fashion-mnist, or name its folder")
    return torch.frombuffer(bytearray(gzip.decompress(path.read_bytes())), dtype=torch.uint8, offset=header_bytes)


def load_fashion(folder: Path, device: torch.device, side: int = 14) -> tuple[Images, Images]:
    """The training and test sets."""

    def split(name: str) -> Images:
        pixels = _read(folder / f"{name}-images-idx3-ubyte.gz", 16).view(-1, 1, 28, 28) / 127.5 - 1
        labels = _read(folder / f"{name}-labels-idx1-ubyte.gz", 8).long()
        return Images(F.adaptive_avg_pool2d(pixels, side).to(device), F.one_hot(labels).float().to(device))

    return split("train"), split("t10k")


def clip_text_encoder() -> tuple[CLIPTextModel, CLIPTokenizer]:
    """open_clip's copy of OpenAI's text tower, in the classes of transformers that a pipeline holds."""
    source = open_clip.create_model("ViT-B-32-quickgelu", "openai").state_dict()
    weights = {
        "embeddings.token_embedding.weight": source["token_embedding.weight"],
        "embeddings.position_embedding.weight": source["positional_embedding"],
    }
    parts = {"ln_1": "layer_norm1", "ln_2": "layer_norm2", "mlp.c_fc": "mlp.fc1", "mlp.c_proj": "mlp.fc2"}
    for kind in ("weight", "bias"):
        weights[f"final_layer_norm.{kind}"] = source[f"ln_final.{kind}"]
        for layer in range(12):
            theirs, ours = f"transformer.resblocks.{layer}", f"encoder.layers.{layer}"
            for old, new in (parts | {"attn.out_proj": "self_attn.out_proj"}).items():
                weights[f"{ours}.{new}.{kind}"] = source[f"{theirs}.{old}.{kind}"]
            for name, third in zip("qkv", source[f"{theirs}.attn.in_proj_{kind}"].chunk(3), strict=True):
                weights[f"{ours}.self_attn.{name}_proj.{kind}"] = third
    model = CLIPTextModel(CLIPTextConfig())
    getattr(model, "text_model", model).load_state_dict(weights)

    bpe = open_clip.SimpleTokenizer()
    special = {"<start_of_text>": "<|startoftext|>", "<end_of_text>": "<|endoftext|>"}
    vocabulary = {special.get(token, token): index for token, index in bpe.encoder.items()}
    return model.eval(), CLIPTokenizer(vocabulary, list(bpe.bpe_ranks), model_max_length=77)


def as_rgb(data: Images) -> Images:
    """[N, 3, 32, 32] pixels in [-1, 1], and the index of each one's caption."""
    return Images(F.pad(data.pixels, (2, 2, 2, 2), value=-1).expand(-1, 3, -1, -1), data.cond.argmax(1))


def write_folder(data: Images, captions: list[str], count: int, folder: Path) -> None:
    folder.mkdir(parents=True)
    with (folder / "metadata.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["file_name", "text"])
        for index, (image, label) in enumerate(zip(data.pixels[:count].movedim(1, -1), data.cond, strict=False)):
            Image.fromarray((image * 127.5 + 127.5).round().byte().cpu().numpy()).save(folder / f"{index:05}.png")
            table.writerow([f"{index:05}.png", captions[label]])


def train_vae(vae: Any, data: Images, steps: int) -> Any:
    def encode(pixels: Tensor) -> tuple[Tensor, Tensor | float]:
        """The latents, and a variational encoder's penalty."""
        code = vae.encode(pixels)[0]
        return (code, 0.0) if isinstance(code, Tensor) else (code.sample(), 1e-5 * code.kl().mean())

    def loss(model: Any, pixels: Tensor, cond: Tensor) -> Tensor:
        latents, penalty = encode(pixels[:32])
        return F.mse_loss(model.decode(latents).sample, pixels[:32]) + penalty

    fit(vae, loss, data, steps, "VAE")
    latents, _ = encode(data.pixels[:1000])
    vae.register_to_config(shift_factor=float(latents.mean()), scaling_factor=float(1 / latents.std()))
    return vae


def train_transformer(backbone: Backbone, data: Images, captions: list[str], steps: int) -> None:
    # Dropped captions become the empty prompt or the paper's negative one, so that either can be guided away from.
    prompts = backbone.encode_prompts([*captions, "", PAPER_NEGATIVE])
    latents = torch.cat([backbone.encode_images(part / 2 + 0.5) for part in data.pixels[:20_000].split(250)])

    def loss(_: nn.Module, x1: Tensor, cond: Tensor) -> Tensor:
        x1, labels = x1[:64], cond[:64]
        dropped = torch.rand(len(x1), device=x1.device) < 0.15
        rows = torch.where(dropped, len(captions) + torch.randint_like(labels, 2), labels)
        s, noise = torch.rand(len(x1), device=x1.device), torch.randn_like(x1)
        x_s = noise.lerp(x1, s.view(-1, 1, 1, 1))
        return F.mse_loss(backbone.velocity(x_s, s, {name: value[rows] for name, value in prompts.items()}), x1 - noise)

    fit(backbone.pipe.transformer.requires_grad_(), loss, Images(latents, data.cond), steps, "transformer")


@click.command(help=__doc__)
@click.argument("out", type=Path)
@click.option("--fashion", type=Path, default=DEBIAN_FOLDER, help="Folder of Fashion-MNIST's four .gz files.")
@click.option("--vae-steps", default=700)
@click.option("--steps", default=2500, help="Of the transformer.")
def main(out: Path, fashion: Path, vae_steps: int, steps: int) -> None:
    if out.exists() and any(out.iterdir()):
        raise click.ClickException(f"{out} is not empty: choose another folder")
    torch.manual_seed(0)
    device = default_device()
    data, test = map(as_rgb, load_fashion(fashion, device, side=28))
    write_folder(data, CAPTIONS, 4000, out / "train")
    write_folder(test, CAPTIONS, 2000, out / "test")

    text_encoder, tokenizer = clip_text_encoder()
    transformer = FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=2,
        attention_head_dim=32,
        num_attention_heads=3,
        joint_attention_dim=512,
        pooled_projection_dim=512,
        axes_dims_rope=(4, 14, 14),
    )
    vae = AutoencoderKL(  # 32x32 pixels to 4x8x8 latents
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
        block_out_channels=(8, 16, 32),
        norm_num_groups=4,
        mid_block_add_attention=False,
        sample_size=32,
    )
    pipe = FluxPipeline(
        scheduler=FlowMatchEulerDiscreteScheduler(),
        vae=train_vae(vae, data, vae_steps),
        text_encoder=text_encoder,
        tokenizer=tokenizer,
        text_encoder_2=T5EncoderModel.from_pretrained("google-t5/t5-small"),
        tokenizer_2=AutoTokenizer.from_pretrained("google-t5/t5-small", model_max_length=TEXT_TOKENS),
        transformer=transformer,
    )
    train_transformer(Backbone(pipe.to(device), device), data, CAPTIONS, steps)
    pipe.save_pretrained(out / "pipeline")


if __name__ == "__main__":
    main()
