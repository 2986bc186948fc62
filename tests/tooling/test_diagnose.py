"""`diagnose`. test_install.py runs it as `python -m attention.doctor`."""

import torch


def test_passes_and_names_the_machine(lib, device, capsys):
    state = torch.get_rng_state()
    assert lib.diagnose(device), capsys.readouterr().out
    report = capsys.readouterr().out
    assert report.count(" ok ") == (16 if device == "cuda" else 15)
    assert all(x in report for x in (torch.__version__, "compute capability 9.0" if device == "cuda" else "the CPU"))
    assert torch.equal(torch.get_rng_state(), state)


def test_reports_wrong_results_and_errors_and_goes_on(lib, patch_plans, capsys):
    patch_plans("diagnosis", "apply_rotary_emb", lambda x, cos, sin: x * torch.nan)
    patch_plans("diagnosis", "mla_paged_decode", lambda *_: {}["a missing kernel"])
    assert not lib.diagnose("cpu")
    failed = [line for line in capsys.readouterr().out.splitlines() if "FAILED" in line]
    assert [line.split()[0] for line in failed] == ["MLA", "rotary"]
    assert "KeyError: 'a missing kernel'" in failed[0]
