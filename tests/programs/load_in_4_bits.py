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
# generate() would ask the GPU whether to stop, which has no answer where kernels are only counted.
with torch.no_grad():
    text = tokenizer.decode(model(**prompt).logits[0, -1].argmax().item() % len(tokenizer))
print("\nfound", json.dumps([weight.is_cuda, text]))
