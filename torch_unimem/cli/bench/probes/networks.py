"""ResNet-50 and distilgpt2, with their real shapes and random weights."""

import torch
import torch.nn.functional as F
from torch import nn


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return [convolution, nn.BatchNorm2d(outputs)]


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        narrow = [*_conv(inputs, width, 1), nn.ReLU(inplace=True)]
        middle = [*_conv(width, width, 3, stride), nn.ReLU(inplace=True)]
        self.body = nn.Sequential(*narrow, *middle, *_conv(width, 4 * width, 1))
        changes_shape = stride > 1 or inputs != 4 * width
        self.shortcut = nn.Sequential(
            *(_conv(inputs, 4 * width, 1, stride) if changes_shape else ())
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = self.body(x)
        return result.add_(self.shortcut(x)).relu_()


def resnet(depths: tuple[int, ...] = (3, 4, 6, 3), width: int = 64) -> nn.Module:
    """Return ResNet-50, or with other sizes a relative."""
    layers, inputs = [*_conv(3, width, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)], width
    for stage, depth in enumerate(depths):
        for block in range(depth):
            layers.append(_Bottleneck(inputs, width << stage, 2 if stage and not block else 1))
            inputs = 4 * width << stage
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))


class _Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = width // 64
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.project = nn.Linear(width, width)
        wide = [nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)]
        self.feed = nn.Sequential(nn.LayerNorm(width), *wide)

    def forward(self, x: torch.Tensor, cache: list[torch.Tensor]) -> torch.Tensor:
        query, *seen = self.attend(x).unflatten(-1, (3, self.heads, 64)).permute(2, 0, 3, 1, 4)
        if first := not cache:
            cache += seen
        else:
            cache[:] = [torch.cat(pair, dim=2) for pair in zip(cache, seen, strict=True)]
        mixed = F.scaled_dot_product_attention(query, cache[0], cache[1], is_causal=first)
        x = x + self.project(mixed.transpose(1, 2).flatten(2))
        result: torch.Tensor = x + self.feed(x)
        return result


class Gpt(nn.Module):
    """distilgpt2, or with other sizes a relative."""

    def __init__(self, layers: int = 6, width: int = 768, vocabulary: int = 50257) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(1024, width)
        self.layers = nn.ModuleList(_Layer(width) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=0.02)

    def forward(
        self, tokens: torch.Tensor, caches: list[list[torch.Tensor]] | None = None
    ) -> torch.Tensor:
        """Return the logits. `caches` holds each layer's keys and values, and is extended."""
        caches = caches or [[] for _ in self.layers]
        start = caches[0][0].size(2) if caches[0] else 0
        x = self.tokens(tokens) + self.positions.weight[start : start + tokens.size(1)]
        for layer, cache in zip(self.layers, caches, strict=True):
            x = layer(x, cache)
        return F.linear(self.norm(x), self.tokens.weight)

    @torch.no_grad()
    def generate(self, tokens: torch.Tensor, count: int) -> torch.Tensor:
        """Choose `count` tokens greedily, and return the logits of the last."""
        caches: list[list[torch.Tensor]] = [[] for _ in self.layers]
        for _ in range(count):
            logits: torch.Tensor = self(tokens, caches)[:, -1:]
            tokens = logits.argmax(-1)
        return logits
