"""The convolutional network of appendix C, with fewer and narrower stages on small latents.

It is the discriminator d(x_t, s, t, c), and the generator of table 11.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

TIME_WIDTH = 64
CONTEXT_WIDTH = 128
MAX_STAGES = 5

Filter = tuple[Tensor, Tensor]  # the weight and the bias of a convolution


def as_image(latents: Tensor) -> Tensor:
    """[B, C, H, W] from latents of any rank. A square number of tokens, [B, L, C], is laid out on its grid."""
    if latents.ndim >= 4:
        return latents.flatten(1, -3)
    if latents.ndim < 3:
        return latents.reshape(len(latents), -1, 1, 1)
    side = math.isqrt(latents.shape[1])
    return latents.mT.unflatten(2, (side, side)) if side**2 == latents.shape[1] else latents[:, None]


def mlp(inputs: int, width: int) -> nn.Sequential:
    """He's initialisation keeps the condition's scale through three of these. With PyTorch's default it arrives
    too faint, and the discriminator learns to judge by the latent's norm alone."""
    first, second = nn.Linear(inputs, width), nn.Linear(width, width)
    nn.init.kaiming_normal_(first.weight, nonlinearity="linear")
    nn.init.kaiming_normal_(second.weight)
    return nn.Sequential(first, nn.SiLU(), second)


class SpectralConv(nn.Conv2d):
    """Spectral normalisation with its power iteration outside `forward`, which `torch.func.grad` needs to be pure.

    Inductor fuses `mv` and `dot`, whereas `vector @ matrix` is a call to BLAS with a kernel to compile on each side.
    """

    bias: Tensor
    left: Tensor
    right: Tensor

    def __init__(self, inputs: int, outputs: int, kernel: int) -> None:
        super().__init__(inputs, outputs, kernel)
        self.register_buffer("left", torch.randn(outputs))
        self.register_buffer("right", torch.empty(inputs * kernel**2))
        for _ in range(15):
            self.power_iteration()

    @torch.no_grad()
    def power_iteration(self) -> None:
        matrix = self.weight.flatten(1)
        self.right.copy_(F.normalize(matrix.T.mv(self.left), dim=0))
        self.left.copy_(F.normalize(matrix.mv(self.right), dim=0))

    def normalised(self) -> Tensor:
        return self.weight / self.left.dot(self.weight.flatten(1).mv(self.right))


class Stage(nn.Module):
    """Conv, residual, adaptive group norm, leaky ReLU."""

    def __init__(self, inputs: int, outputs: int, kernel: int, groups: int) -> None:
        super().__init__()
        self.stride, self.padding, self.groups = min(kernel, 2), int(kernel == 4), groups
        self.conv, self.skip = SpectralConv(inputs, outputs, kernel), SpectralConv(inputs, outputs, 1)
        self.modulation = nn.Linear(CONTEXT_WIDTH, 2 * outputs)

    def filter(self) -> Filter:
        """The residual is average pooling and a 1x1 convolution, so it folds into the middle of the main kernel."""
        pooled = self.skip.normalised().expand(-1, -1, self.stride, self.stride) / self.stride**2
        return self.conv.normalised() + F.pad(pooled, [self.padding] * 4), self.conv.bias + self.skip.bias

    def forward(self, x: Tensor, filter: Filter, context: Tensor) -> Tensor:
        h = F.conv2d(x, *filter, self.stride, self.padding)
        scale, shift = self.modulation(context)[..., None, None].chunk(2, dim=1)
        return F.leaky_relu(torch.addcmul(shift, F.group_norm(h, self.groups), 1 + scale), 0.2)


class ConvNet(nn.Module):
    def __init__(self, latent_shape: tuple[int, ...], embedding_dim: int) -> None:
        super().__init__()
        channels, *sides = as_image(torch.empty(1, *latent_shape, device="meta")).shape[1:]
        side = min(sides)
        halvings = min(side.bit_length() - 1, MAX_STAGES)
        kernels = [4 if i < 3 and side >> i > 2 else 2 for i in range(halvings)] or [1]
        # Narrow stages are one group each: 32 groups of a channel or two would erase most of a tiny feature map.
        base, groups = (64, 32) if side >= 32 else (32, 1)
        widths = [channels] + [base << i for i in range(len(kernels))]
        self.stages = nn.ModuleList(Stage(widths[i], widths[i + 1], kernel, groups) for i, kernel in enumerate(kernels))
        self.source, self.target = mlp(1, TIME_WIDTH), mlp(1, TIME_WIDTH)
        self.times, self.text = mlp(2 * TIME_WIDTH, CONTEXT_WIDTH), mlp(embedding_dim, CONTEXT_WIDTH)
        self.context = mlp(2 * CONTEXT_WIDTH, CONTEXT_WIDTH)
        self.head = nn.Linear(widths[-1], 1)

    def power_iteration(self) -> None:
        for module in self.modules():
            if isinstance(module, SpectralConv):
                module.power_iteration()

    def filters(self) -> list[Filter]:
        return [stage.filter() for stage in self.stages if isinstance(stage, Stage)]

    def context_of(self, s: Tensor, t: Tensor, embedding: Tensor) -> Tensor:
        times = self.times(torch.cat([self.source(s[:, None]), self.target(t[:, None])], dim=1))
        return F.silu(self.context(torch.cat([times, self.text(F.rms_norm(embedding, embedding.shape[1:]))], dim=1)))

    def logits(self, x: Tensor, filters: list[Filter], context: Tensor) -> Tensor:
        """The part of `forward` that reads the latents. Several passes can share its other arguments."""
        h = as_image(x)
        for stage, filter in zip(self.stages, filters, strict=True):
            h = stage(h, filter, context)
        return self.head(h.mean((2, 3))).squeeze(1)

    def forward(self, x: Tensor, s: Tensor, t: Tensor, embedding: Tensor) -> Tensor:
        """[B] logits. The discriminator's estimate log p_t(x) - log p_guided(x) (eq. 13)."""
        return self.logits(x, self.filters(), self.context_of(s, t, embedding))
