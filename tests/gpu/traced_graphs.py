"""Prints the graphs that reach Inductor for each model: `traced_graphs.py DEVICE MODEL...`.

No code is generated. Constants are folded on the GPU, so that has to compute.
"""

import json
import os
import sys
from pathlib import Path

os.environ.update(USE_HUB_KERNELS="0")
sys.path.append(str(Path(__file__).parents[2] / "torch_unimem/cli/bench"))

import torch
import torch.nn.functional as F
from probes.networks import Gpt, resnet
from probes.transformers_and_unet import Llama, Unet, Vit
from torch import nn
from torch._inductor import compile_fx, config

LAST = torch.channels_last


def images(channels=3, size=32, layout=torch.contiguous_format):
    return torch.ones(2, channels, size, size).contiguous(memory_format=layout)


def tokens():
    return torch.ones(2, 8, dtype=torch.long)


class Calling(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.function(*self.layers, *inputs)


def under_autocast(model, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        return model(x) + torch.ones(1, device=x.device).to(x.device)


def from_transformers(name, **sizes):
    import transformers

    kind = getattr(transformers, name)
    model = kind(kind.config_class(vocab_size=99, num_hidden_layers=1, use_cache=False, **sizes))
    return Calling(lambda model, x: model(x)[0], model), tokens()


SIZES = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 32}
MODELS = {
    "rows of a channels-last convolution": lambda: (
        Calling(lambda conv, x: conv(x).permute(0, 2, 3, 1).view(-1, 8), nn.Conv2d(3, 8, 3)),
        images(layout=LAST),
    ),
    "a head that is padded": lambda: (
        nn.Linear(64, 1001).bfloat16(),
        torch.ones(64, 64).bfloat16(),
    ),
    "group norm and upsampling": lambda: (
        nn.Sequential(nn.GroupNorm(1, 3), nn.Upsample(scale_factor=2), nn.Dropout()),
        images(layout=LAST),
    ),
    "svd": lambda: (
        Calling(lambda layer, x: torch.linalg.svd(layer(x))[2], nn.Linear(4, 4)),
        torch.ones(4, 4),
    ),
    "a loss": lambda: (
        Calling(lambda layer, x: F.logsigmoid(F.rms_norm(layer(x), [4])), nn.Linear(4, 4)),
        torch.ones(4, 4),
    ),
    "resnet": lambda: (resnet(width=4).to(memory_format=LAST), images(layout=LAST)),
    "gpt": lambda: (Calling(under_autocast, Gpt(1, 64, 99)), tokens()),
    "llama": lambda: (
        Calling(lambda model, x: model(x, [[]]), Llama(1, 192, 99).bfloat16()),
        tokens(),
    ),
    "vit": lambda: (Vit(1, 64, 64), images(size=64)),
    "unet": lambda: (Unet(16), images(4, 8), torch.ones(2, dtype=torch.long)),
    "encoder layer": lambda: (nn.TransformerEncoderLayer(16, 2, 32), torch.ones(5, 2, 16)),
    "bert": lambda: from_transformers("BertModel", **SIZES),
    "mistral": lambda: from_transformers("MistralModel", num_key_value_heads=1, **SIZES),
}


def describe(node):
    values = torch.utils._pytree.tree_leaves(node.meta.get("val"))
    tensors = [f"{x.device} {x.dtype} {x.shape} {x.stride()}" for x in values if torch.is_tensor(x)]
    return f"{node.format_node()} {tensors}"


class HasBeenTraced(Exception):
    pass


def graphs_of(name, device, trains):
    found = []

    def note(graph, inputs, **options):
        found.append([describe(node) for node in graph.graph.nodes])
        if not trains or options["is_backward"]:
            raise HasBeenTraced
        return graph.forward

    model, *inputs = (part.to(device) for part in MODELS[name]())
    compile_fx._compile_fx_inner = note
    torch.compiler.reset()
    try:
        with torch.set_grad_enabled(trains):
            torch.compile(model.train(trains), fullgraph=True)(*inputs)
    except Exception:
        if len(found) != 1 + trains:
            raise
    return found


if __name__ == "__main__":
    device, *names = sys.argv[1:]
    if device == "unimem":
        import torch_unimem  # noqa: F401
    torch.backends.cudnn.enabled = config.force_disable_caches = config.force_shape_pad = True
    torch._functorch.config.force_non_lazy_backward_lowering = True
    for name in names:
        print(json.dumps({name: [graphs_of(name, device, trains) for trains in (False, True)]}))
