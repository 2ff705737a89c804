import importlib

import lightning
import pytest
import pytorch_lightning
import torch
from helpers import U, data

from torch_unimem.lightning import UnimemPrecision, UnimemStrategy


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        result = self.layer(batch)
        self.seen = result.device.type, result.dtype
        return result.float().square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.1)


def fit(epochs=2, resume=None, save=None, **options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    model, trainer = Regression(), lightning.Trainer(max_epochs=epochs, **quiet, **options)
    trainer.fit(model, torch.utils.data.DataLoader(data(16, 4), batch_size=4), ckpt_path=resume)
    if save:
        trainer.save_checkpoint(save)
    return model.seen, model.layer.weight.tolist()


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_naming_the_accelerator_trains_on_the_device(precision):
    (_, dtype), weights = fit(accelerator="cpu", precision=precision)
    assert fit(accelerator=U, precision=precision) == ((U, dtype), weights)


def test_the_plugins_can_be_passed_and_a_run_resumes(tmp_path):
    whole = fit(accelerator=U, strategy=UnimemStrategy(), plugins=UnimemPrecision("16-mixed"))
    assert whole[0] == (U, torch.float16)
    fit(1, save=tmp_path / "half.ckpt", accelerator=U, precision="16-mixed")
    assert fit(resume=tmp_path / "half.ckpt", accelerator=U, precision="16-mixed") == whole


def test_too_many_devices_is_an_error():
    with pytest.raises(RuntimeError, match="Invalid device index"):
        lightning.Trainer(accelerator=U, devices=99)


@pytest.mark.parametrize("package", ["lightning.fabric", "lightning_fabric"])
def test_fabric_trains_in_mixed_precision(package):
    fabric = importlib.import_module(package).Fabric(accelerator=U, precision="16-mixed")
    model = torch.nn.Linear(4, 1)
    seen = []
    model.register_forward_hook(lambda *call: seen.append((call[2].device.type, call[2].dtype)))
    model, _ = fabric.setup(model, torch.optim.SGD(model.parameters()))
    fabric.backward(model(torch.ones(1, 4, device=fabric.device)).sum() / 2**16)
    assert seen == [(U, torch.float16)]
    assert model.bias.grad.item() == 1  # The loss was scaled.


def test_the_older_package_name_trains_on_the_device():
    members = {n: vars(Regression)[n] for n in ("training_step", "configure_optimizers")}
    model = type("Older", (pytorch_lightning.LightningModule,), members)()
    model.layer = Regression().layer
    trainer = pytorch_lightning.Trainer(max_epochs=2, accelerator=U, barebones=True)
    trainer.fit(model, torch.utils.data.DataLoader(data(16, 4), batch_size=4))
    assert (model.seen[0], model.layer.weight.tolist()) == (U, fit(accelerator="cpu")[1])
