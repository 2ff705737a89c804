import json
import sys

import bitsandbytes
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], quantization_config=config)
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
prompt = tokenizer("The capital of France is", return_tensors="pt").to(model.device)
weight = model.model.layers[0].mlp.up_proj.weight
assert isinstance(weight, bitsandbytes.nn.Params4bit)
assert weight.dtype == torch.uint8
text = tokenizer.decode(model.generate(**prompt, max_new_tokens=2, do_sample=False)[0])
print("\nfound", json.dumps([weight.is_cuda, text]))
