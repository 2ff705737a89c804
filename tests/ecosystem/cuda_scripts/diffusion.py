"""A diffusers training step, and a pipeline."""

import json

import diffusers
import torch

torch.manual_seed(0)
blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["UpBlock2D"]}
unet = diffusers.UNet2DModel(4, block_out_channels=[8], norm_num_groups=4, **blocks)
diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler(10)).save_pretrained("pipeline")
pipeline = diffusers.DDPMPipeline.from_pretrained("pipeline").to("cuda")
optimizer, losses = torch.optim.AdamW(pipeline.unet.parameters()), []
for _ in range(2):
    clean, steps = torch.rand(2, 3, 4, 4).cuda(), torch.randint(10, (2,), device="cuda")
    noise = torch.randn_like(clean)
    guess = pipeline.unet(pipeline.scheduler.add_noise(clean, noise, steps), steps).sample
    loss = torch.nn.functional.mse_loss(guess, noise)
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
generator = torch.Generator("cuda").manual_seed(3)
images = pipeline(generator=generator, num_inference_steps=3, output_type="np").images
print(json.dumps([losses, (images * 255).round().tolist(), pipeline.device.type]))
