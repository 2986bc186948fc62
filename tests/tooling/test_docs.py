"""The code blocks and links of the docs: Python runs, signatures match the real ones, and commands are tried dry."""

import ast
import inspect
import json
import re
import shlex
import subprocess
from pathlib import Path

import kernels
import pytest
import torch
from oracle import make_qkv, randn, relative_l2

from benchmarks import report, summary
from builder.manifest import ROOT

PAGES = sorted(path.relative_to(ROOT).as_posix() for folder in (ROOT, ROOT / "docs") for path in folder.glob("*.md"))
MODULES = {"docs/flash3.md": "flash3", "docs/topk.md": "flash_mla", "docs/flash.md": "rotary"}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def example(page, index=0):
    return blocks(page, "python")[index]


def test_each_python_block_has_a_test_here():
    named = re.findall(r'\("([\w/]+\.md)"(?:, (\d))?\)', Path(__file__).read_text())
    tested = {(page, int(index or 0)) for page, index in named}
    assert {(page, index) for page in PAGES for index in range(len(blocks(page, "python")))} <= tested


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


def test_the_guard_s_example_reports_each_head(lib, device, capsys):
    exec(example("docs/quantized.md"), names := {"lib": lib, **dict(zip("qkv", make_qkv(device)))})
    assert names["quantized"].shape == names["q"].shape[::2]
    assert "of the heads were quantized" in capsys.readouterr().out


def test_the_checkpoint_example_attends_only_once(lib, exact_calls):
    x = randn("cpu", 1, 9, 2, 16).requires_grad_()
    exec(example("docs/training.md"), names := {"lib": lib, "x": x, "block": lambda x: lib.attention(x, x, x.sin())})
    names["out"].sum().backward()
    assert len(exact_calls) == 1


def test_explain_prints_what_its_example_shows(lib):
    (block,) = (x for x in blocks("docs/api.md", "text") if x.startswith(">>>"))
    (first, second), names = re.findall(r">>> (.*)", block), {"lib": lib, "torch": torch}
    exec(first, names)
    assert str(eval(second, names)) == block.partition(second)[2].strip()


def signatures(page):
    """Yield whether each is an op's, its name, and its parameters up to the first that is left out."""
    functions, _, ops = (ROOT / page).read_text().partition("\n## Ops\n")
    for is_op, text in enumerate((functions, ops)):
        for block in re.findall(r"```text\n([^>].*?)```", text, re.DOTALL):
            for name, listed in re.findall(
                r"^(?:lib\.\w+\.)?([a-z_0-9]+)\(((?:[^()]|\(.*?\))*)\)", block, re.MULTILINE
            ):
                shown, left_out, _ = listed.partition("...")
                yield is_op, name, ast.parse(f"def f({shown}): pass").body[0].args, bool(left_out)


@pytest.mark.parametrize("page", [page for page in PAGES if any(signatures(page))])
def test_signatures_are_the_real_ones(lib, page):
    for is_op, name, shown, is_cut in signatures(page):
        names = [x.arg for x in (*shown.args, *shown.kwonlyargs)]
        if is_op:
            real = [x.name for x in getattr(lib.ops, name).default._schema.arguments]
        else:
            function = getattr(getattr(lib, MODULES.get(page, ""), lib), name, None) or getattr(lib, name)
            real = inspect.signature(function).parameters
            defaults = [*zip(shown.args[::-1], shown.defaults[::-1]), *zip(shown.kwonlyargs, shown.kw_defaults)]
            assert all(real[x.arg].default == ast.literal_eval(value) for x, value in defaults), name
        assert names == list(real)[: len(names) if is_cut else None], name


@pytest.mark.parametrize("page", PAGES)
def test_commands_name_targets_and_options_that_exist(page, run_python):
    for block in blocks(page, "sh"):
        subprocess.run(["bash", "-n"], input=block, text=True, check=True)
    for command in set(re.findall(r"(?:^|`)(make [^`#&\n]+)", (ROOT / page).read_text(), re.MULTILINE)):
        subprocess.run([*shlex.split(command), "--dry-run"], cwd=ROOT, check=True, capture_output=True)
    options = set(
        re.findall(r"--\w+", " ".join(re.findall(r"python -m benchmarks ([^`\n]*)", (ROOT / page).read_text())))
    )
    assert not options or options <= set(re.findall(r"--\w+", run_python("-m", "benchmarks", "--help")))


@pytest.mark.parametrize("page", ["README.md", "docs/speed.md"])
def test_tables_of_figures_are_those_of_the_data_file(page):
    results = json.loads((ROOT / "docs/speed.json").read_text())
    printed = f"{summary.table_of_gains(results)}\n{report.tables(results)}".splitlines()
    rows = re.findall(r"^\|.*\| \d+\.\d+ \|.*", (ROOT / page).read_text(), re.MULTILINE)
    assert rows
    assert set(rows) <= set(printed)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings}
