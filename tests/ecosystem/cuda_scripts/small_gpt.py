"""In the style of nanoGPT: autocast, a scaler, fused AdamW, pinning, a checkpoint and sampling."""

import json

import torch
from torch import nn

device = "cuda"
assert torch.cuda.is_available()
torch.manual_seed(1337)
torch.backends.cudnn.allow_tf32 = True
tokens = torch.arange(400) * 7 % 23


class Gpt(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.place = nn.Embedding(23, 16), nn.Embedding(8, 16)
        self.qkv, self.norm, self.drop = nn.Linear(16, 48), nn.LayerNorm(16), nn.Dropout(0.1)
        self.head = nn.Linear(16, 23, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        x = self.drop(self.embed(ids) + self.place(torch.arange(ids.size(1), device=ids.device)))
        q, k, v = self.qkv(self.norm(x))[:, None].chunk(3, -1)
        x = x + nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)[:, 0]
        return self.head(x)


def batch():
    rows = torch.stack([tokens[i : i + 9] for i in torch.randint(390, (4,))])
    rows = rows.pin_memory() if device != "cpu" else rows
    return rows.to(device, non_blocking=True)


model, losses = Gpt().to(device), []
optimizer = torch.optim.AdamW(model.parameters(), 1e-2, fused=True)
scaler = torch.amp.GradScaler(device)
for step in range(6):
    ids = batch()
    with torch.autocast(device_type=device, dtype=torch.bfloat16):
        logits = model(ids[:, :-1]).float()  # The CPU's autocast lists do this, and CUDA's do not.
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=False)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad(set_to_none=True)
    losses.append(loss.item())
    if step == 2:
        torch.save(model.state_dict(), "checkpoint.pt")
torch.cuda.synchronize()
model.load_state_dict(torch.load("checkpoint.pt", map_location=device))
drawn = torch.multinomial(model.eval()(batch()[:, :8])[:, -1].softmax(-1), 1)
print(json.dumps([losses, drawn.tolist(), drawn.device.type]))
