"""`make publish`, from a committed copy of the checkout to a mock Hub."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from local_build import TARGET, commit_a_copy, git, release_build
from mock_hub import TOKEN, MockHub

from builder.manifest import BUILD
from builder.target import Target

pytestmark = release_build
REPO = "someone/attention"
LOAD = f"""
import kernels, torch
lib = kernels.get_kernel("{REPO}", version=1, trust_remote_code=True)
x = torch.randn(1, 9, 2, 16)
torch.testing.assert_close(*(own.scaled_dot_product_attention(x, x, x) for own in (lib, torch.nn.functional)))
print(lib.__file__)
"""


@pytest.fixture
def hub():
    with MockHub() as server:
        yield server
        server.shutdown()


@pytest.fixture
def checkout(tmp_path):
    directory = commit_a_copy(tmp_path / "checkout")
    for target in (TARGET, Target(TARGET.manifest)):
        shutil.copytree(target.variant, directory / BUILD.name / target.variant.name)
    return directory


@pytest.fixture
def publish(hub, checkout, tmp_path):
    def run(*settings, token=TOKEN):
        own = [f"BIN={Path(sys.executable).parent}", "VENV=", f"REPO={REPO}", f"CUDA={TARGET.cuda}"]
        environment = hub.environment(tmp_path / "publisher", token)
        command = ["make", "--silent", "publish", *own, *settings]
        return subprocess.run(command, cwd=checkout, env=environment, capture_output=True, text=True, timeout=300)

    return run


def assert_refused(result, message):
    assert result.returncode != 0
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_a_first_release_loads_with_get_kernel(hub, publish, tmp_path):
    result = publish()
    assert result.returncode == 0, result.stderr
    files = hub.files(REPO, "v1")
    assert {name.split("/")[1] for name in files if "/" in name} == {"torch-cpu", TARGET.variant.name}
    assert not any(name.endswith(".pyc") for name in files)
    assert hub.files(REPO, "main")["README.md"] == files["README.md"]
    assert f'get_kernel("{REPO}"'.encode() in files["README.md"]

    environment = hub.environment(tmp_path / "user", token=None)
    loaded = subprocess.run([sys.executable, "-c", LOAD], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert loaded.returncode == 0, loaded.stderr
    assert loaded.stdout.startswith(str(tmp_path / "user"))
    assert TARGET.variant.name in loaded.stdout


def test_a_later_release_removes_stale_files_and_a_dry_run_only_names_them(hub, publish):
    stale = ["build/torch-cpu/gone.py", "build/torch29-cxx11-cu126-x86_64-linux/__init__.py"]
    hub.commit(REPO, "main", {})
    for branch in ("v0", "v1"):
        hub.commit(REPO, branch, dict.fromkeys([*stale, "NOTICE"], b"old"))
    dry = publish("DRY_RUN=1", token=None)
    assert [line.removeprefix("remove ") for line in dry.stdout.splitlines() if line.startswith("remove")] == stale
    assert not hub.writes

    assert publish().returncode == 0
    assert hub.files(REPO, "v1").keys() & {*stale, "NOTICE"} == {"NOTICE"}
    assert hub.files(REPO, "v0").keys() == {*stale, "NOTICE"}
    assert sum("/commit/v1" in path for path in hub.writes) == 1


def test_a_dry_run_creates_no_repository(hub, publish):
    assert "Would publish" in publish("DRY_RUN=1").stdout
    assert not hub.writes


@pytest.mark.parametrize(
    ("settings", "token", "message"),
    [
        ([], None, "there is no Hugging Face token"),
        ([], "hf_wrong", f"could not publish to {REPO}"),
        (["REPO="], TOKEN, "name it with its owner"),
        (["REPO=a/b/c"], TOKEN, "could not publish to a/b/c"),
        (["CUDA="], TOKEN, "cu128-"),
    ],
)
def test_bad_settings_are_refused(hub, publish, settings, token, message):
    assert_refused(publish(*settings, token=token), message)
    assert not hub.branches


@pytest.mark.parametrize(
    ("path", "old", "new", "commit", "message"),
    [
        ("README.md", "#", "##", False, "uncommitted changes"),
        ("csrc/mla/combine.cu", "\n", "\n\n", True, "is not a release build of these sources"),
        ("build/torch-cpu/layers.py", "\n", "\n\n", False, "was changed after it was built"),
        ("build/*-linux/metadata.json", '"8.9",', "", False, "lacks the architectures 8.9"),
    ],
)
def test_a_dirty_or_partial_build_is_refused(hub, checkout, publish, path, old, new, commit, message):
    (file,) = checkout.glob(path)
    file.write_text(file.read_text().replace(old, new, 1))
    if commit:
        git(checkout, "commit", "--all", "--message", "Change")
    assert_refused(publish(), message)
    assert not hub.writes
