import json

import lightning
import torch


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        self.was_on_gpu = batch.is_cuda
        return (self.layer(batch) / 8).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.02, fused=True)


def fit(epochs, checkpoint=None):
    precision = "16-mixed" if torch.cuda.is_available() else "32-true"
    model, trainer = Regression(), lightning.Trainer(max_epochs=epochs, precision=precision)
    batches = torch.utils.data.DataLoader(torch.arange(64.0).sin().view(16, 4), batch_size=4)
    trainer.fit(model, batches, ckpt_path=checkpoint)
    return model, trainer.checkpoint_callback.best_model_path


models = fit(2)[0], fit(2, fit(1)[1])[0]
weights = [model.layer.weight[0].tolist() for model in models]
print("\nfound", json.dumps([models[0].was_on_gpu, *weights]))
