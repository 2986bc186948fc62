"""MLA's errors and plans, and its functions as citizens of PyTorch."""

import random

import pytest
import torch
from mla_oracle import for_decode, make_batch

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def small(device, **options):
    return make_batch(device, [3, 2], [9, 7], page_size=4, **options)


def test_opcheck(lib, device):
    batch = small(device)
    arguments, q = (*batch.values(), 0.1, True, "auto"), batch["q_nope"]
    torch.library.opcheck(lib.ops.mla, arguments)
    torch.library.opcheck(lib.ops.mla_into, (q.new_zeros(q.shape), torch.zeros(q.shape[:2], device=device), *arguments))


@pytest.mark.parametrize("decode", [False, True])
def test_one_graph_serves_all_sizes(lib, device, decode):
    function = lib.mla_paged_decode if decode else lib.mla_paged_prefill
    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    for requests in (5, 7, 9):
        batch = make_batch(device, [1 if decode else 2] * requests, [10 * requests] * requests, page_size=3)
        batch = for_decode(batch) if decode else batch
        out = batch["q_nope"].new_zeros(batch["q_nope"].shape) if decode else None
        with torch.compiler.set_stance("default" if requests == 5 else "fail_on_recompile"):
            results = compiled(**batch, out=out)
        assert all(map(torch.equal, results, function(**batch)))
        assert out is None or torch.equal(out, results[0])


def test_exports(lib, device):
    class Layer(torch.nn.Module):
        def forward(self, batch):
            return lib.mla_paged_prefill(**batch)

    program, later = torch.export.export(Layer(), (small(device),)), small(device)
    assert all(map(torch.equal, program.module()(later), Layer()(later)))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("given_out", [False, True])
def test_follows_autocast_and_backward_says_why_not(lib, device, compiled, given_out):
    batch, function = small(device), lib.mla_paged_prefill
    expected, _ = function(**batch)
    batch["q_pe"] = batch["q_pe"].float().requires_grad_()
    given = torch.zeros_like(expected, dtype=torch.float32) if given_out else None
    with torch.autocast(device, torch.bfloat16):
        out, _ = (torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function)(
            **batch, out=given
        )
    assert torch.equal(given if given_out else out, expected.to(out.dtype))
    with pytest.raises(NotImplementedError, match=r"mla\w* has no backward"):
        out.sum().backward()


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("q_nope", lambda x: x[..., :96], ValueError, r"q_nope has shape \(5, 16, 96\); it must be \(T, H, 128 or"),
        ("q_nope", lambda x: x.float(), TypeError, "q_nope is float32; it must be float16 or bfloat16"),
        ("q_pe", lambda x: x[:, :8], ValueError, r"q_pe has shape .* \(5, 16, 64\)"),
        ("ckv_cache", lambda x: x[0], ValueError, r"ckv_cache has shape .* \(pages, page_size, 512\)"),
        ("kpe_cache", lambda x: x.half(), TypeError, "kpe_cache is float16; it must be bfloat16"),
        ("qo_indptr", lambda x: None, TypeError, "qo_indptr is a NoneType"),
        ("qo_indptr", lambda x: x[:0], ValueError, r"qo_indptr has shape \(0,\)"),
        ("kv_indptr", lambda x: x[1:], ValueError, r"kv_indptr has shape \(2,\); it must be \(3,\)"),
        ("kv_indices", lambda x: x.long(), TypeError, "kv_indices is int64; it must be int32"),
        ("kv_lens", lambda x: [9, 7], TypeError, "kv_lens is a list"),
        ("sm_scale", lambda x: float("nan"), ValueError, "sm_scale is nan"),
        ("strategy", lambda x: "sm70", ValueError, "strategy is 'sm70'"),
        ("lse", lambda x: torch.zeros(5, 16).half(), TypeError, "lse is float16; it must be float32"),
        ("qo_indptr", lambda x: x + 1, ValueError, r"qo_indptr\[2\] is 6; it must be from 4 to 5"),
        ("kv_indptr", lambda x: x.flip(0), ValueError, r"kv_indptr\[1\] is 3; it must be from 5 to 5"),
        ("kv_lens", lambda x: x + 2, ValueError, r"kv_lens\[1\] is 9; it must be from 0 to 8"),
        (
            "kv_indices",
            lambda x: x.index_fill(0, x.new_tensor(4).long(), 8),
            ValueError,
            r"kv_indices\[4\] is 8; .* 8 pages",
        ),
    ],
)
def test_bad_input(lib, monkeypatch, device, name, change, error, message):
    if device == "cuda":
        monkeypatch.setenv("ATTENTION_CHECK", "1")
    batch = small(device)
    with pytest.raises(error, match=message):
        lib.mla_paged_prefill(**batch | {name: change(batch.get(name))})


@pytest.fixture
def plan(internal, dry_run, make_gpu):
    def make(entries, pages=1000, capability=(9, 0), strategy="auto"):
        floats = [
            torch.empty(*sizes, width, device="meta").half() for sizes in ((40, 16), (pages, 1)) for width in (512, 64)
        ]
        integers = [torch.empty(size, device="meta", dtype=torch.int32) for size in (4, 4, entries)]
        call = internal("mla.call").Call(*floats, *integers, *[None] * 7, True, strategy)
        return dry_run(internal("mla.plan").plan_mla, call, make_gpu(capability))

    return make


def test_scratch_is_bounded_and_ignores_the_pool(plan):
    assert plan(500).scratch_bytes == 0
    assert 0 < plan(10**6).scratch_bytes == plan(10**8, pages=10**8).scratch_bytes < 50 * 2**20


def test_the_kernel_follows_the_gpu(plan):
    assert [plan(9999, capability=x).steps[-1][0][4:] for x in ((8, 0), (9, 0), (12, 0))] == [
        "sm80",
        "sm90",
        "sm80",
    ]
    assert [plan(9, capability=x).steps[-1][0][4:] for x in ((8, 0), (9, 0), (12, 0))] == ["sm80", "tokens", "sm80"]
    with pytest.raises(RuntimeError, match=r"needs compute capability 9\.0, but"):
        plan(9, capability=(8, 9), strategy="sm90")
    with pytest.raises(RuntimeError, match=r"needs compute capability 8\.0 or later"):
        plan(9, capability=(7, 5))
    with pytest.raises(ValueError, match="kv_indices has room for 1073741824 keys"):
        plan(2**30)


@pytest.mark.parametrize(("slots", "split", "parts"), [(264, 0, 0), (268, 4, 64), (250, 0, 0), (16, 16, 128)])
def test_only_a_short_last_wave_of_listed_keys_is_split(internal, slots, split, parts):
    plan = internal("mla.plan")._split_last_wave(internal("mla.launch").Plan("sm90", 64, 132, slots, 64), 32)
    assert (plan.split_slots, plan.max_parts) == (split, parts)


def test_the_serving_example_runs(run_python):
    assert run_python("examples/mla_serving.py").splitlines()[-1] == "step 3: lengths [8, 43, 20], output (3, 16, 512)"


def test_division_by_multiplication_is_exact(internal):
    rng = random.Random(0)
    for value in (*range(1, 300), 2**29 + 1, 2**30 - 2**10, *(rng.randrange(1, 2**30) for _ in range(300))):
        _, multiplier, shift = internal("mla.launch").divisor(value).values()
        assert multiplier < 2**32
        multiple = (2**31 - 1) // value * value
        for number in (0, value - 1, value, multiple - 1, multiple, 2**31 - 1, rng.randrange(2**31)):
            assert 2 * number * multiplier >> 32 + shift == number // value
