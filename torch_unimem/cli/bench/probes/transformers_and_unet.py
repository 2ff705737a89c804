"""A Llama, a vision transformer and a diffusion UNet, with random weights."""

import torch
import torch.nn.functional as F
from torch import nn

Cache = list[torch.Tensor]
HEAD = 64


def _rotated(x: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
    first, second = x.chunk(2, dim=-1)
    return x * angles.cos() + torch.cat((-second, first), dim=-1) * angles.sin()


class _LlamaLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.splits = [width, width // 3, width // 3]
        self.attend = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, sum(self.splits), False))
        self.project = nn.Linear(width, width, bias=False)
        self.widen = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, 16 * width // 3, False))
        self.narrow = nn.Linear(8 * width // 3, width, bias=False)

    def forward(self, x: torch.Tensor, angles: torch.Tensor, cache: Cache) -> torch.Tensor:
        parts = self.attend(x).split(self.splits, dim=-1)
        query, key, value = (part.unflatten(-1, (-1, HEAD)).transpose(1, 2) for part in parts)
        seen = [_rotated(key, angles), value]
        causal = not cache
        cache[:] = [torch.cat(pair, dim=2) for pair in zip(cache, seen, strict=False)] or seen
        mixed = F.scaled_dot_product_attention(
            _rotated(query, angles), cache[0], cache[1], is_causal=causal, enable_gqa=True
        )
        x = x + self.project(mixed.transpose(1, 2).flatten(2))
        gate, values = self.widen(x).chunk(2, dim=-1)
        result: torch.Tensor = x + self.narrow(F.silu(gate) * values)
        return result


class Llama(nn.Module):
    """SmolLM2-135M's shapes, or with other sizes a relative. The width is a multiple of 192."""

    def __init__(self, layers: int = 30, width: int = 576, vocabulary: int = 49152) -> None:
        super().__init__()
        self.tokens, self.norm = nn.Embedding(vocabulary, width), nn.RMSNorm(width)
        self.layers = nn.ModuleList(_LlamaLayer(width) for _ in range(layers))
        self.rates = nn.Buffer(torch.logspace(0, -4, HEAD // 2).repeat(2))

    def forward(self, tokens: torch.Tensor, caches: list[Cache]) -> torch.Tensor:
        """Return the last token's logits. `caches` has a list for each layer, and is extended."""
        start = caches[0][0].size(2) if caches[0] else 0
        angles = torch.arange(start, start + tokens.size(1), device=tokens.device)[:, None]
        x, angles = self.tokens(tokens), angles * self.rates
        for layer, cache in zip(self.layers, caches, strict=True):
            x = layer(x, angles, cache)
        return F.linear(self.norm(x[:, -1]), self.tokens.weight)


class Vit(nn.Module):
    """ViT-S/16, or with other sizes a relative."""

    def __init__(self, layers: int = 12, width: int = 384, side: int = 224) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, 16, 16)
        self.positions = nn.Parameter(torch.randn((side // 16) ** 2, width) / 50)
        layer = nn.TransformerEncoderLayer(
            width, width // HEAD, 4 * width, activation="gelu", batch_first=True, norm_first=True
        )
        self.encoder = nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)
        self.head = nn.Linear(width, 1000)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """Return the logits."""
        x = self.patches(images).flatten(2).transpose(1, 2) + self.positions
        logits: torch.Tensor = self.head(self.encoder(x).mean(1))
        return logits


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.first, self.second = (
            nn.Sequential(nn.GroupNorm(8, width), nn.SiLU(), nn.Conv2d(width, outputs, 3, 1, 1))
            for width in (inputs, outputs)
        )
        self.time, self.shortcut = nn.Linear(HEAD, outputs), nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: torch.Tensor, time: torch.Tensor) -> torch.Tensor:
        hidden = self.first(x) + self.time(time)[..., None, None]
        result: torch.Tensor = self.second(hidden) + self.shortcut(x)
        return result


class Unet(nn.Module):
    """Three levels of residual blocks, with attention at the bottom."""

    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.enter, self.leave = nn.Conv2d(4, width, 3, 1, 1), nn.Conv2d(width, 4, 3, 1, 1)
        self.down = nn.ModuleList(_Residual(width, width) for _ in range(3))
        self.attend = nn.MultiheadAttention(width, 2, batch_first=True)
        self.up = nn.ModuleList(_Residual(2 * width, width) for _ in range(3))

    def forward(self, x: torch.Tensor, steps: torch.Tensor) -> torch.Tensor:
        """Return the predicted noise."""
        time = (steps[:, None] * torch.logspace(0, -4, HEAD, device=x.device)).sin()
        x, skips = self.enter(x), []
        for block in self.down:
            skips.append(block(x, time))
            x = F.avg_pool2d(skips[-1], 2)
        flat = x.flatten(2).transpose(1, 2)
        x = x + self.attend(flat, flat, flat, need_weights=False)[0].transpose(1, 2).view_as(x)
        for block in self.up:
            x = block(torch.cat((F.interpolate(x, scale_factor=2), skips.pop()), dim=1), time)
        noise: torch.Tensor = self.leave(x)
        return noise
