"""The other libraries, behind one signature."""

import importlib
import json
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import NamedTuple

from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention


class Contender(NamedTuple):
    attend: Callable[[Tensor, Tensor, Tensor, bool], Tensor]  # (B, S, H, D) tensors Q, K and V, and `causal`
    # Entered outside the timed calls, which must not pay for it.
    setting: Callable[[], AbstractContextManager[object]] = nullcontext


BASELINE = "cuDNN"
_OPTIONAL_MODULES = {"FA3": "flash_attn_interface", "FA4": "flash_attn.cute"}


def available_peers() -> dict[str, Contender]:
    peers = {
        BASELINE: Contender(_through_torch, partial(sdpa_kernel, SDPBackend.CUDNN_ATTENTION)),
        "FA2": Contender(_through_torch, partial(sdpa_kernel, SDPBackend.FLASH_ATTENTION)),
    }
    for name, module in _OPTIONAL_MODULES.items():
        try:
            peers[name] = Contender(partial(_flash, importlib.import_module(module).flash_attn_func))
        except ImportError:
            continue
    return peers


def recorded_ratios(head_dim: int, causal: bool, length: int) -> dict[str, float]:
    """Each optional peer's speed over cuDNN's, from an earlier run on an H100."""
    recorded = json.loads((Path(__file__).parent / "data" / "peers_h100.json").read_text())
    for row in recorded["forward"]:
        if (row["head_dim"], row["causal"], row["length"]) == (head_dim, causal, length):
            return {name: row[name] / row[BASELINE] for name in _OPTIONAL_MODULES}
    return {}


def _through_torch(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    heads_first = (q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
    out = scaled_dot_product_attention(*heads_first, is_causal=causal, enable_gqa=q.shape[2] != k.shape[2])
    return out.transpose(1, 2)


def _flash(
    function: Callable[..., Tensor | tuple[Tensor, ...]], q: Tensor, k: Tensor, v: Tensor, causal: bool
) -> Tensor:
    result = function(q, k, v, causal=causal)
    return result[0] if isinstance(result, tuple) else result
