"""Answers several requests at once with transformers' continuous batching, over a paged cache."""

import argparse
import os
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, ContinuousBatchingConfig, GenerationConfig

QUESTIONS = ["What is the capital of France?", "Name three planets.", "Say in one sentence why the sky is blue."]

os.environ.setdefault("LOCAL_KERNELS", f"org/attention={Path(__file__).resolve().parent.parent / 'build'}")
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("questions", nargs="*", default=QUESTIONS)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the Hub, or a folder")
parser.add_argument("--tokens", type=int, default=32, help="the most to generate for each request")
arguments = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
# transformers takes a kernel for continuous batching only if its name contains "flash".
model: Any = AutoModelForCausalLM.from_pretrained(
    arguments.model, dtype=torch.bfloat16, attn_implementation="org/attention:flash3"
)
tokenizer: Any = AutoTokenizer.from_pretrained(arguments.model)
chats = [[{"role": "user", "content": question}] for question in arguments.questions]
prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)

generation = GenerationConfig(do_sample=False, max_new_tokens=arguments.tokens, eos_token_id=tokenizer.eos_token_id)
batching = ContinuousBatchingConfig(num_blocks=32, max_batch_tokens=512, use_cuda_graph=device == "cuda")
results = model.to(device).generate_batch(prompts, generation, continuous_batching_config=batching, progress_bar=False)
answers = {tuple(x.prompt_ids): x.generated_tokens for x in results.values()}
for question, prompt in zip(arguments.questions, prompts):
    print(question, "->", repr(tokenizer.decode(answers[tuple(prompt)], skip_special_tokens=True)))
