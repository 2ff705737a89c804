"""A Trainer fine-tune, and generation."""

import json

import torch
import transformers

transformers.set_seed(0)
sizes = {"n_layer": 1, "n_head": 2, "n_embd": 8, "vocab_size": 12, "n_positions": 12}
config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
transformers.GPT2LMHeadModel(config).save_pretrained("base")
model = transformers.AutoModelForCausalLM.from_pretrained("base", device_map="cuda")
rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(12, (8, 6))]
options = {"max_steps": 3, "logging_steps": 1, "save_steps": 2, "disable_tqdm": True}
arguments = transformers.TrainingArguments("out", learning_rate=0.01, report_to=[], **options)
trainer = transformers.Trainer(model, arguments, train_dataset=rows)
trainer.train()
model.save_pretrained("base")
tokens = model.eval().generate(torch.tensor([[1, 2]]).cuda(), max_new_tokens=4)
losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
print(json.dumps([losses, tokens.tolist(), tokens.device.type]))
