"""The demo and some examples. The others are tested with their features."""

import re
import shutil

import pytest
import torch

from builder.manifest import ROOT


def test_the_demo_runs(run_python):
    report = dict(line.split(maxsplit=1) for line in run_python("examples/demo.py").splitlines())
    assert float(report["error"].split()[0]) < torch.finfo(torch.bfloat16).eps / 2
    assert {"kernel", "time"} <= report.keys()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_gpu_the_demo_needs_only_the_cpu_variant(run_python, monkeypatch, tmp_path):
    shutil.copytree(ROOT / "build" / "torch-cpu", tmp_path / "torch-cpu")
    monkeypatch.setenv("LOCAL_KERNELS", f"org/attention={tmp_path}")
    assert f"loaded   {tmp_path / 'torch-cpu'}" in run_python("examples/demo.py")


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
