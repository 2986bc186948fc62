"""Serves a Llama-like model from a paged FP8 cache, with each decoding step in one CUDA graph.

It also gives the model's perplexity on Python's language reference, with that cache and with one in bfloat16.
"""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from kernels import get_kernel
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

E4M3, PAGE_SIZE = torch.float8_e4m3fn, 16
# Later keys and values may be so much larger than those of the calibration before they saturate.
HEADROOM = 2

os.environ.setdefault("LOCAL_KERNELS", f"org/attention={Path(__file__).resolve().parent.parent / 'build'}")
lib = get_kernel("org/attention", version=1)


class Server:
    """Holds the caches of some sequences. `descales` has a pair for each layer, if the caches are in e4m3."""

    def __init__(self, model: Any, sequences: int, capacity: int, descales: list[list[Tensor]] | None = None) -> None:
        config, pages, device = model.config, -(-capacity // PAGE_SIZE), model.device
        shape = (config.num_hidden_layers, 2, sequences * pages, PAGE_SIZE, config.num_key_value_heads, config.head_dim)
        self.model, self.descales = model, descales
        self.caches = torch.zeros(shape, dtype=E4M3 if descales else torch.bfloat16, device=device)
        self.table = torch.arange(sequences * pages, dtype=torch.int32, device=device).view(sequences, pages)
        self.lengths = torch.zeros(sequences, dtype=torch.int32, device=device)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Any:
        descales = dict(zip(("k_descale", "v_descale"), self.descales[layer] if self.descales else ()))
        places = {"cache_seqlens": self.lengths, "block_table": self.table}
        return lib.flash_attn_with_kvcache(
            q, *self.caches[layer], k, v, softmax_scale=scale, causal=True, **places, **descales
        )

    @torch.no_grad()
    def feed(self, tokens: Tensor) -> Tensor:
        """Append tokens to each sequence, and return their logits."""
        positions = self.lengths[:, None] + torch.arange(tokens.shape[1], device=tokens.device)
        logits: Tensor = self.model(tokens, position_ids=positions, use_cache=False, server=self).logits
        self.lengths += tokens.shape[1]
        return logits

    def generate(self, prompts: Tensor, count: int) -> Tensor:
        latest, graph = self.feed(prompts)[:, -1:].argmax(-1), None
        answers = [latest.clone()]

        def step() -> None:
            latest.copy_(self.feed(latest).argmax(-1))

        while len(answers) < count:
            # The first step has warmed up all that the graph needs. The lengths then grow on the GPU.
            if len(answers) == 2 and latest.is_cuda:
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                    step()
            graph.replay() if graph else step()
            answers.append(latest.clone())
        return torch.cat(answers, 1)


def through_server(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, **options: Any) -> tuple[Tensor, None]:
    inputs = (x.transpose(1, 2).bfloat16() for x in (q, k, v))
    return options["server"].attend(module.layer_idx, *inputs, options["scaling"]).to(q.dtype), None


AttentionInterface.register("through_server", through_server)


def calibrate(model: Any, tokens: Tensor) -> list[list[Tensor]]:
    """Find a descale for each head of K and of V, from the largest values that these tokens leave in a 16-bit cache."""
    server = Server(model, *tokens.shape)
    server.feed(tokens)
    largest = server.caches.abs().amax((2, 3, 5)).float()
    return [list(pair) for pair in largest * HEADROOM / torch.finfo(E4M3).max]


def perplexity(model: Any, rows: Tensor, descales: list[list[Tensor]] | None) -> float:
    logits = (Server(model, 1, len(row), descales).feed(row[None])[0, :-1].float() for row in rows)
    losses = [torch.nn.functional.cross_entropy(own, row[1:]) for own, row in zip(logits, rows)]
    return torch.stack(losses).mean().exp().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the Hub, or a folder")
    parser.add_argument("--rows", type=int, default=16, help="of text for the perplexity")
    parser.add_argument("--length", type=int, default=1024, help="of each row, in tokens")
    parser.add_argument("--tokens", type=int, default=16, help="to generate")
    arguments = parser.parse_args()

    # Most CPUs multiply bfloat16 slowly.
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    model: Any = AutoModelForCausalLM.from_pretrained(
        arguments.model, dtype=dtype, attn_implementation="through_server"
    )
    tokenizer: Any = AutoTokenizer.from_pretrained(arguments.model)
    count = (arguments.rows + 1) * arguments.length
    text = tokenizer("\n".join(topics.values()), truncation=True, max_length=count, return_tensors="pt").input_ids
    first, rows = text.view(-1, arguments.length).to(device).split([1, arguments.rows])
    descales = calibrate(model.to(device), first)
    for name, own in (("bfloat16", None), ("e4m3", descales)):
        print(f"perplexity with a cache in {name}: {perplexity(model, rows, own):.3f}")

    prompts = tokenizer(["The capital of France is", "The capital of Japan is"], return_tensors="pt").input_ids.to(
        device
    )
    answers = Server(model, len(prompts), prompts.shape[1] + arguments.tokens, descales).generate(
        prompts, arguments.tokens
    )
    print(*map(repr, tokenizer.batch_decode(torch.cat([prompts, answers], 1))), sep="\n")


if __name__ == "__main__":
    main()
