"""The demo, and the code and the links in the docs. The other examples are tested with their features."""

import re

import kernels
import pytest
import torch
from oracle import make_qkv, relative_l2

from builder.manifest import ROOT

PAGES = sorted(path.relative_to(ROOT).as_posix() for folder in (ROOT, ROOT / "docs") for path in folder.glob("*.md"))


def example(page, index=0):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[index]


def test_the_demo_runs(run_python):
    report = dict(line.split(maxsplit=1) for line in run_python("examples/demo.py").splitlines())
    assert float(report["error"].split()[0]) < torch.finfo(torch.bfloat16).eps / 2
    assert {"kernel", "time"} <= report.keys()


def test_the_block_sparse_example_errs_more_with_fewer_blocks(run_python):
    errors = [float(x) for x in re.findall(r"error (\S+),", run_python("examples/block_sparse.py", "--patches", "32"))]
    assert 0 < errors[0] <= errors[1] < errors[2] <= errors[3] < 1


def test_the_fine_tuning_example_packs_documents(run_python):
    printed = run_python("examples/finetune_packed.py", "--row", "96", "--document", "32", "--steps", "2")
    assert [2 < float(x) < 7 for x in re.findall(r"3 documents, loss (\S+)", printed)] == [True, True]


def test_the_serving_example_answers(run_python):
    assert "Paris" in run_python("examples/serve.py", "--tokens", "8").splitlines()[0]


def test_the_video_example_runs_a_tiny_pipeline(run_python, tmp_path):
    diffusers, transformers = pytest.importorskip("diffusers"), pytest.importorskip("transformers")
    from tiny_diffusers import TEXT, build

    config = transformers.UMT5Config(vocab_size=32128, d_model=TEXT, d_ff=8, num_layers=1, num_heads=2)
    diffusers.WanPipeline(
        tokenizer=transformers.AutoTokenizer.from_pretrained("google-t5/t5-small"),
        text_encoder=transformers.UMT5EncoderModel(config),
        vae=build("AutoencoderKLWan"),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        transformer=build("WanTransformer3DModel"),
    ).save_pretrained(tmp_path)
    sizes = ("--size", "5", "32", "32", "--steps", "2")
    run_python("examples/video.py", "--model", tmp_path, "--output", tmp_path, *sizes)
    assert sorted(x.stem for x in tmp_path.glob("*.gif")) == ["default", "exact", "sage"]


def test_the_one_line_switches_a_model(exact_calls):
    model = torch.nn.TransformerEncoderLayer(16, 2)
    exec(example("README.md"), {"kernels": kernels, "model": model})
    model(torch.ones(3, 16))
    assert len(exact_calls) == 1


@pytest.mark.parametrize(("page", "index"), [("README.md", 1), ("CARD.md", 0)])
def test_the_direct_calls_run(lib, run_python, page, index):
    """Loading `lib` has set LOCAL_KERNELS."""
    assert (
        run_python("-c", f"{example(page, index)}print(out.shape)").splitlines()[-1] == "torch.Size([2, 1024, 8, 128])"
    )


def test_the_cache_example_appends(lib, device):
    exec(example("docs/flash.md"), names := {"lib": lib, "torch": torch, "device": device})
    assert torch.equal(names["k_cache"][[3, 4], [4, 8]], names["k"][:, 0])


def test_the_fp8_example_gives_its_one_value_back(lib, device):
    exec(example("docs/fp8.md"), names := {"lib": lib, "torch": torch, "device": device})
    assert relative_l2(names["out"], names["v"].repeat_interleave(4, 2)) < 0.04


def test_the_topk_example_is_causal_attention_while_keys_are_few(lib, device):
    exec(example("docs/topk.md"), names := {"lib": lib, "torch": torch, "device": device})
    q, k = names["q"][:, :32], names["latents"][:, :32]
    assert relative_l2(names["out"][:, :32], lib.attention(q, k, k[..., :512], causal=True)) < 0.01


def test_the_blocks_example_quantizes_close_to_exact_attention(lib, device):
    exec(example("docs/masks.md"), names := {"lib": lib, "torch": torch, "device": device})
    assert relative_l2(names["quantized"], names["out"]) < 0.08


def test_the_transformers_example_reaches_our_op(exact_calls):
    exec(example("docs/transformers.md"), names := {"name": "openai-community/gpt2"})
    names["model"](torch.ones(1, 3).long())
    assert len(exact_calls) == 12


def test_the_model_example_switches_its_model(lib):
    exec(example("docs/models.md"), names := {"lib": lib})
    assert names["model"].config._attn_implementation.startswith("sageattn")


def test_the_layer_example_quantizes(lib):
    exec(example("docs/models.md", 1), names := {"device": "cpu"})
    inputs = [x.transpose(1, 2) for x in make_qkv("cpu", 1, 70, 90, 2, 2)]
    assert torch.equal(names["model"](*inputs), lib.sageattn(*inputs))


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings}
