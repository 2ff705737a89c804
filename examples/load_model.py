"""Loads a Hugging Face language model onto unimem, generates, and says what that cost.

Run it with `python examples/load_model.py NAME_OR_FOLDER`, after `pip install transformers`.
"""

import argparse

import psutil
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoTokenizer

import torch_unimem


def main() -> None:
    """Load the model that the command line names, and continue a prompt."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="distilbert/distilgpt2")
    parser.add_argument("--prompt", default="Unified memory means that")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    prompt = tokenizer(options.prompt, return_tensors="pt").to("unimem")
    # This imports the model's code, which is then not counted with its weights.
    kind = MODEL_FOR_CAUSAL_LM_MAPPING[type(AutoConfig.from_pretrained(options.model))]
    before = psutil.Process().memory_info().rss
    with torch_unimem.audit() as report:
        model = kind.from_pretrained(options.model, dtype="auto").to("unimem")
        tokens = model.generate(**prompt, max_new_tokens=16, do_sample=False)
    grown = psutil.Process().memory_info().rss - before

    print(tokenizer.decode(tokens[0]).strip())
    print(f"weights: {model.get_memory_footprint() / 2**20:.0f} MiB on {model.device}")
    print(f"the process grew by {grown / 2**20:.0f} MiB")
    print(report)


if __name__ == "__main__":
    main()
