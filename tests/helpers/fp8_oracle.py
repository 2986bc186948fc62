"""Sequences in e4m3, judged by plain attention over their stored values."""

from dataclasses import dataclass

import torch
from oracle import LSE_TOLERANCE, assert_close_to, relative_l2
from ragged_oracle import Flash, expected, padded, paged

E4M3 = torch.float8_e4m3fn
# With Q in e4m3 the weights are in e4m3 too, and the tensor cores keep 14 bits of a score.
FP8_ERROR, FP8_LSE_TOLERANCE = 0.04, 0.02


@dataclass
class Stored:
    """Each list has a tensor for each sequence. Those of e4m3 are held in bfloat16, in which torch can index them."""

    flash: Flash
    qs: list
    ks: list
    vs: list
    q_dtype: torch.dtype
    descales: dict

    @staticmethod
    def draw(flash, lengths, heads=4, kv_heads=2, dim=64, value_dim=None, q_dtype=torch.bfloat16):
        qs, ks, vs = flash.sequences(lengths, heads, kv_heads, dim, value_dim)
        ks, vs = ([(x * 20).to(E4M3).bfloat16() for x in part] for part in (ks, vs))
        sizes = {"k_descale": 0.05, "v_descale": 0.05}
        if q_dtype == E4M3:
            qs, sizes["q_descale"] = [(x * 20).to(E4M3).bfloat16() for x in qs], 0.05
        descales = {name: (torch.rand(len(qs), kv_heads, device=flash.device) + 0.5) * x for name, x in sizes.items()}
        return Stored(flash, qs, ks, vs, q_dtype, descales)

    def varlen(self, page_size=None, **options):
        flash = self.flash
        k, v, table = (
            paged(self.ks, self.vs, page_size) if page_size else (torch.cat(self.ks), torch.cat(self.vs), None)
        )
        lengths = (flash.offsets(self.qs), flash.offsets(self.ks), max(map(len, self.qs)), max(map(len, self.ks)))
        inputs = (torch.cat(self.qs).to(self.q_dtype), k.to(E4M3), v.to(E4M3))
        return flash.varlen(*inputs, *lengths, block_table=table, **self.descales, **options)

    def kvcache(self, page_size=None, **options):
        k, v, table = paged(self.ks, self.vs, page_size) if page_size else (padded(self.ks), padded(self.vs), None)
        inputs = (torch.stack(self.qs).to(self.q_dtype), k.to(E4M3), v.to(E4M3))
        lengths = self.flash.ints([len(x) for x in self.ks])
        return self.flash.kvcache(*inputs, cache_seqlens=lengths, block_table=table, **self.descales, **options)

    def true_values(self):
        def scaled(x, descale):
            return x.double() * descale.repeat_interleave(x.shape[1] // len(descale))[:, None]

        ones = torch.ones(len(self.qs), 1, device=self.flash.device)
        parts = zip("qkv", (self.qs, self.ks, self.vs))
        return [[*map(scaled, part, self.descales.get(f"{name}_descale", ones))] for name, part in parts]

    def assert_right(self, result, **options):
        out, lse = result
        if out.dim() == 4:
            out, lse = out.flatten(0, 1), lse.transpose(0, 1).flatten(1)
        exact, exact_lse = expected(*self.true_values(), **options)
        if self.q_dtype == E4M3:
            assert out.dtype == torch.bfloat16
            assert relative_l2(out, exact) < FP8_ERROR
            assert (out - exact).norm(dim=-1).max() < 3 * FP8_ERROR * exact.norm(dim=-1).max()
        else:
            plain = expected(*([x.to(self.q_dtype) for x in part] for part in self.true_values()), **options)[0]
            assert_close_to(out, exact, plain)
        tolerance = FP8_LSE_TOLERANCE if self.q_dtype == E4M3 else LSE_TOLERANCE
        torch.testing.assert_close(lse.double(), exact_lse, rtol=LSE_TOLERANCE, atol=tolerance)

    def check(self, function, page_size=None, num_splits=0, **options):
        self.assert_right(getattr(self, function)(page_size, num_splits=num_splits, **options), **options)
