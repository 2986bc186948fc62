"""The demo, and the code and the links in the docs. The other examples are tested with their features."""

import re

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


@pytest.mark.parametrize("page", ["README.md", "CARD.md"])
def test_the_first_example_runs(lib, run_python, page):
    """Loading `lib` has set LOCAL_KERNELS."""
    assert run_python("-c", f"{example(page)}print(out.shape)").splitlines()[-1] == "torch.Size([2, 1024, 8, 128])"


def test_the_cache_example_appends(lib, device):
    exec(example("docs/flash.md"), names := {"lib": lib, "torch": torch, "device": device})
    assert torch.equal(names["k_cache"][[3, 4], [4, 8]], names["k"][:, 0])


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
