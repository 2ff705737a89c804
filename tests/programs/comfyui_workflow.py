"""ComfyUI's text-to-image nodes, from a tiny random model and a random prompt to the pixels."""

import importlib
import json
import sys

import torch

sys.path.insert(0, sys.argv.pop(1))
importlib.import_module("comfy.options").enable_args_parsing()
nodes, comfy = importlib.import_module("nodes"), importlib.import_module("comfy")
management = comfy.model_management


def randomized(module):
    generator = torch.Generator().manual_seed(0)
    for name, weight in module.named_parameters():
        values = torch.randn(weight.shape, generator=generator) * weight.shape[1:].numel() ** -0.5
        weight.data.copy_(
            values if weight.dim() > 1 else values * 0.1 + name.endswith(("weight", "scale"))
        )
    return module


sizes = {"image_size": 8, "in_channels": 4, "out_channels": 4, "model_channels": 32}
sizes |= {"channel_mult": [1, 2], "num_res_blocks": [1, 1], "context_dim": 16, "legacy": False}
sizes |= {"transformer_depth": [1, 1], "transformer_depth_output": [1] * 4}
sizes |= {"transformer_depth_middle": 1, "use_spatial_transformer": True}
config = importlib.import_module("comfy.supported_models").SD15(sizes)
config.set_inference_dtype(management.unet_dtype(), None)
network = randomized(config.get_model({}))
model = comfy.model_patcher.ModelPatcher(
    network, management.get_torch_device(), management.unet_offload_device()
)
decoder = randomized(importlib.import_module("comfy.taesd.taesd").TAESD())
vae = comfy.sd.VAE(decoder.state_dict())
prompts = [[[torch.arange(64.0).view(1, 4, 16).mul(n).sin(), {}]] for n in (1, 2)]
with torch.inference_mode():
    (latent,) = nodes.EmptyLatentImage().generate(64, 64)
    (latent,) = nodes.KSampler().sample(model, 0, 2, 2.0, "euler", "normal", *prompts, latent, 0.3)
    (image,) = nodes.VAEDecode().decode(vae, latent)
found = [*latent["samples"].flatten()[::32].tolist(), *image.flatten()[::1531].tolist()]
print("\nfound", json.dumps([management.cpu_state.name, str(network.get_dtype()), found]))
