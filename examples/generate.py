"""Generates text with a pretrained model in transformers, from a padded batch of prompts."""

import argparse
import os
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPTS = ["The capital of France is", "Once upon a time, in a village at the edge of a great forest,"]

os.environ.setdefault("LOCAL_KERNELS", f"org/attention={Path(__file__).resolve().parent.parent / 'build'}")
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompts", nargs="*", default=PROMPTS)
parser.add_argument("--model", default="openai-community/gpt2", help="a name on the Hugging Face Hub, or a folder")
parser.add_argument("--tokens", type=int, default=20, help="how many to generate")
arguments = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(arguments.model, padding_side="left")
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
model: Any = AutoModelForCausalLM.from_pretrained(
    arguments.model, dtype=torch.bfloat16, attn_implementation="org/attention"
)

inputs = tokenizer(arguments.prompts, padding=True, return_tensors="pt").to(device)
tokens = model.to(device).generate(
    **inputs, max_new_tokens=arguments.tokens, do_sample=False, pad_token_id=tokenizer.pad_token_id
)
for text in tokenizer.batch_decode(tokens, skip_special_tokens=True):
    print(repr(text))
