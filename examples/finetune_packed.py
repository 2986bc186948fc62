"""Fine-tunes a language model on documents that are packed into rows, with no padding and no mask.

The documents are the topics of Python's own help. Their positions restart, which keeps them from seeing each other.
"""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

os.environ.setdefault("LOCAL_KERNELS", f"org/attention={Path(__file__).resolve().parent.parent / 'build'}")
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="openai-community/gpt2", help="a name on the Hugging Face Hub, or a folder")
parser.add_argument("--row", type=int, default=2048, help="the tokens of one step")
parser.add_argument("--document", type=int, default=512, help="the most tokens of one document")
parser.add_argument("--steps", type=int, default=20)
arguments = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
model: Any = AutoModelForCausalLM.from_pretrained(
    arguments.model, dtype=torch.float32, attn_implementation="org/attention"
)
tokenizer = AutoTokenizer.from_pretrained(arguments.model)
documents = tokenizer(list(topics.values()), truncation=True, max_length=arguments.document).input_ids
tokens = torch.tensor([token for document in documents for token in document], device=device)
positions = torch.tensor([place for document in documents for place in range(len(document))], device=device)
# A document's first token is not predicted from the one before it.
labels = tokens.masked_fill(positions == 0, -100)
rows = list(zip(*(x[None].split(arguments.row, 1) for x in (tokens, positions, labels))))

optimizer = torch.optim.AdamW(model.to(device).train().parameters(), lr=5e-5)
for step in range(arguments.steps):
    input_ids, position_ids, targets = rows[step % len(rows)]
    with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
        loss = model(input_ids, position_ids=position_ids, labels=targets, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: {int((position_ids == 0).sum())} documents, loss {loss.item():.3f}")
