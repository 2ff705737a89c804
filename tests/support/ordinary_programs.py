"""Programs that never name unimem. Usage: ordinary_programs.py DEVICE [MODULE to import first]."""

import importlib
import importlib.util
import json
import sys
import tempfile

import torch
import torch.utils.checkpoint
from torch import nn

DEVICE = sys.argv[1]
torch.backends.cudnn.allow_tf32 = False  # It would magnify the last bit of a sum.
for name in sys.argv[2:]:
    importlib.import_module(name)


def sample(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(DEVICE)


def tiny_gpt():
    import transformers

    sizes = {"n_layer": 1, "n_head": 2, "n_embd": 8, "vocab_size": 12, "n_positions": 6}
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    )


def torch_training(_):
    model = nn.Sequential(nn.Linear(3, 4), nn.Dropout(), nn.Linear(4, 1)).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters())
    rows = torch.utils.data.DataLoader(sample(6, 3).cpu(), 3, pin_memory=True, num_workers=1)
    for batch in rows:
        torch.utils.checkpoint.checkpoint(
            model, batch.to(DEVICE), use_reentrant=False
        ).sum().backward()
        optimizer.step()
    return model[0].weight + batch.is_pinned()


def torch_second_derivative(_):
    x, scale = sample(3).requires_grad_(), torch.tensor(2.0, requires_grad=True)
    (first,) = torch.autograd.grad((x * scale).sin().sum(), x, create_graph=True)
    first.sum().backward()
    return x.grad * scale.grad


def torch_data_parallel(_):
    return nn.DataParallel(nn.Linear(3, 2))(sample(4, 3))


def torch_fork_rng(_):
    with torch.random.fork_rng():
        torch.rand(3, device=DEVICE)
    return torch.rand(3, device=DEVICE)


def torch_block_mask(_):
    from torch.nn.attention.flex_attention import create_block_mask

    # Left to choose, a CUDA build takes cuda even where it has no driver.
    lacks_its_gpu = torch.backends.cuda.is_built() and not torch.cuda.is_available()
    where = {"device": "cpu"} if lacks_its_gpu else {}
    return create_block_mask(lambda b, h, q, k: q >= k, 1, 1, 4, 4, **where).to_dense()


def torch_bare_index(_):
    return sample(2).cpu().to(0) if torch.cuda.is_available() else sample(2)


def transformers_trainer(folder):
    import transformers

    options = {"max_steps": 2, "save_steps": 1, "report_to": [], "disable_tqdm": True}
    arguments = transformers.TrainingArguments(folder, use_cpu=DEVICE == "cpu", **options)
    rows, model = [{"input_ids": torch.arange(6), "labels": torch.arange(6)}] * 4, tiny_gpt()
    transformers.Trainer(model, arguments, train_dataset=rows).train()
    return model.lm_head.weight


def transformers_device_map(folder):
    tiny_gpt().save_pretrained(folder)
    model = type(tiny_gpt()).from_pretrained(folder, device_map="auto")
    return model(torch.arange(6, device=model.device)[None]).logits


def accelerate_loop(_):
    import accelerate

    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerator, model = accelerate.Accelerator(), nn.Linear(3, 1)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    accelerator.backward(model(sample(2, 3).to(accelerator.device)).sum())
    optimizer.step()
    return model.weight


def peft_adapter(folder):
    import peft

    config = peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False)
    peft.get_peft_model(nn.Sequential(nn.Linear(3, 2)), config).save_pretrained(folder)
    base = nn.Sequential(nn.Linear(3, 2)).to(DEVICE)
    return peft.PeftModel.from_pretrained(base, folder)(sample(2, 3))


def lightning_fit(_):
    import lightning
    from lightning.pytorch.plugins.environments import LightningEnvironment

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(3, 1)

        def training_step(self, batch):
            self.seen = self.layer(batch)
            return self.seen.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    model = Model()
    # Left to look for a cluster, Lightning starts MPI wherever mpi4py is installed.
    alone = {"devices": 1, "plugins": LightningEnvironment()}
    lightning.Trainer(max_epochs=2, **alone, **quiet).fit(
        model, torch.utils.data.DataLoader(sample(2, 3).cpu())
    )
    return model.seen


def diffusers_step(_):
    import diffusers

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = diffusers.UNet2DModel(4, block_out_channels=[8], norm_num_groups=4, **blocks).to(DEVICE)
    unet(sample(1, 3, 4, 4), 5).sample.sum().backward()
    return unet.conv_in.bias.grad


def torchvision_training(_):
    import torchvision

    model = torchvision.models.squeezenet1_1(num_classes=2).to(DEVICE)
    model(sample(1, 3, 32, 32)).sum().backward()
    return model.features[0].bias.grad


LIBRARIES = ("torch", "transformers", "accelerate", "peft", "lightning", "diffusers", "torchvision")
results = {}
for name, program in list(globals().items()):
    library, _, rest = name.partition("_")
    if rest and library in LIBRARIES and importlib.util.find_spec(library):
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as folder:
            result = program(folder)
        results[name] = [str(result.device), result.tolist()]
print(json.dumps(results))
