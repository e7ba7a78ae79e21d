"""Models by name: in commands and in Python, `pull`, `list` and `rm`, and llama.cpp's downloads."""

import json
import os
import time
from pathlib import Path

import gguf
import huggingface_hub
import pytest
from huggingface_hub import constants

from ggrt import Model
from ggrt.errors import InputError
from ggrt.fetching import fetch_model, fetch_unquantized
from ggrt.hub import ModelRequest, is_hub_name
from tests.cli.conftest import ggrt  # noqa: F401
from tests.hub.server import REPO, offer, offer_checkpoint

SHARDS = "Q8_0/tiny-Q8_0-00001-of-00002.gguf", "Q8_0/tiny-Q8_0-00002-of-00002.gguf"


@pytest.fixture
def run(ggrt, hub):  # noqa: F811
    return ggrt


def listed(run):
    return {model["name"]: model for model in json.loads(run("list", "--json").out)["models"]}


def bytes_under(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file() and not path.is_symlink())


@pytest.mark.parametrize(
    ("name", "quant", "file"),
    [
        ("a/b:latest", "", ""),
        ("hf.co/a/b:q4_0", "Q4_0", ""),
        ("hf://a/b", "", ""),
        ("https://huggingface.co/a/b/tree/main", "", ""),
        ("a/b:dir/x--y.gguf", "", "dir/x--y.gguf"),
        ("hf.co/a/b/x.gguf", "", "x.gguf"),
        ("https://huggingface.co/a/b/resolve/main/d/x.gguf?download=true", "", "d/x.gguf"),
    ],
)
def test_each_form_of_a_name(name, quant, file):
    assert is_hub_name(name)
    assert ModelRequest.parse(name) == ("a/b", quant, file)


@pytest.mark.parametrize("name", ["a/b:../x.gguf", "hf.co/a/b/blob/dev/x.gguf", "hf.co/a", "a/b/x.gguf"])
def test_other_branches_and_places_are_refused(name):
    with pytest.raises(InputError):
        ModelRequest.parse(name)


def test_a_path_or_its_typo_never_goes_to_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("models").mkdir()
    assert not any(map(is_hub_name, ["models/typo", "other/x.gguf", "x", "./a/b", "/a/b", "a/b/c", "a\0/b"]))
    assert is_hub_name("models/name:Q4_0")


def test_a_name_does_wherever_a_path_does(run, hub, tmp_path):
    offer_checkpoint(hub, tmp_path)
    path = run("pull", REPO).out.strip()
    hub.requests.clear()
    for words in ([REPO], ["-m", REPO], ["-hf", f"hf.co/{REPO}"], [path]):
        assert json.loads(run("info", "--json", *words).out)["files"] == [path]
    assert run("tokenize", REPO, "-p", "a").out == run("tokenize", "-m", path, "-p", "a").out != ""
    with Model(REPO, context=32, threads=1) as model:
        assert str(model.path) == path
    assert not hub.requests
    assert run("info", REPO, "-m", path).status == 2


def test_info_as_json_agrees_with_the_gguf_package(run, hub, tmp_path):
    offer_checkpoint(hub, tmp_path)
    found, reader = (
        json.loads(run("info", REPO, "--json", "--tensors").out),
        gguf.GGUFReader(fetch_model(REPO)),
    )
    assert found["parameters"] == sum(tensor.n_elements for tensor in reader.tensors)
    assert found["tensors"] == [
        {"name": each.name, "type": each.tensor_type.name, "shape": each.shape.tolist()}
        for each in reader.tensors
    ]
    for key, value in found["metadata"].items():
        stated = reader.fields[key].contents()
        assert value in (stated, {"length": len(stated)} if isinstance(stated, list) else None)


def test_a_file_a_token_and_no_network(run, hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    monkeypatch.setenv("HF_TOKEN", "")
    offer(hub, "tiny-Q4_K_M.gguf", *SHARDS)
    assert "--offline" in run("info", "-hf", REPO, "--offline").err
    assert "--offline" in run("pull", REPO, "--offline").err
    assert not hub.requests
    run("info", "--hf-repo", f"{REPO}:Q4_K_M", "--hf-file", SHARDS[0], "--hf-token", "hf_secret")
    assert hub.downloads == list(SHARDS)
    assert {request["Authorization"] for request in hub.requests} == {"Bearer hf_secret"}
    assert (
        "did you mean tiny-Q4_K_M.gguf?" in run("info", "-hf", f"hf://{REPO}", "-hff", "tiny-q4_k_m.gguf").err
    )
    assert "secret" not in run("info", REPO, "-hft", "secret\n").err


def test_only_pull_looks_for_a_newer_file(run, hub):
    offer(hub, "tiny-Q4_0.gguf")
    first = fetch_model(REPO)
    hub.commit, hub.files["tiny-Q4_0.gguf"] = "1" * 40, b"newer"
    assert fetch_model(REPO) == first
    run("pull", REPO)
    assert fetch_model(REPO).read_bytes() == b"newer"
    assert listed(run)[f"{REPO}:Q4_0"]["bytes"] == len("tiny-Q4_0.gguf") + len("newer")


def test_rm_deletes_only_what_it_names(run, hub, tmp_path):
    offer(
        hub, "tiny-Q4_K.gguf", "tiny-Q4_K_M.gguf", "other-Q4_K_M.gguf", "mmproj-Q8_0.gguf", "a.onnx", *SHARDS
    )
    for file in hub.files:
        huggingface_hub.hf_hub_download(REPO, file)
    tags = {"Q4_K", "tiny-Q4_K_M.gguf", "other-Q4_K_M.gguf", "mmproj-Q8_0.gguf", "Q8_0"}
    before = bytes_under(tmp_path)
    assert set(listed(run)) == {f"{REPO}:{tag}" for tag in tags}
    for names in ([REPO], [f"{REPO}:Q4_K_M"], [f"{REPO}:Q8_0", f"{REPO}:Q2_K"], [str(tmp_path)]):
        assert run("rm", *names).status == 1
    assert "would delete" in run("rm", REPO, "--all", "--dry-run").out
    assert bytes_under(tmp_path) == before

    assert run("rm", f"{REPO}:q8_0").status == 0
    assert before - bytes_under(tmp_path) == len("".join(SHARDS))
    assert set(listed(run)) == {f"{REPO}:{tag}" for tag in tags - {"Q8_0"}}
    assert run("rm", REPO, "--all").status == 0
    assert not listed(run)
    assert Path(huggingface_hub.hf_hub_download(REPO, "a.onnx", local_files_only=True)).is_file()


def test_a_conversion_is_listed_with_its_last_use_and_removed_with_its_checkpoint(run, hub, tmp_path):
    offer_checkpoint(hub, tmp_path)
    huggingface_hub.hf_hub_download(REPO, "model.safetensors")
    assert not listed(run)  # it is another program's so far
    fetch_model(REPO)
    for file in (tmp_path / "cache").rglob("*.gguf"):
        os.utime(file, (4e7, 4e7))
    assert listed(run)[f"{REPO}:Q8_0"]["last_used"].startswith("1971")
    fetch_model(REPO)
    found = listed(run)
    assert int(found[f"{REPO}:Q8_0"]["last_used"][:4]) >= time.gmtime().tm_year - 1
    assert [model["kind"] for model in found.values()] == ["conversion", "safetensors"]
    before = bytes_under(tmp_path)
    said = run("rm", REPO).out
    freed = before - bytes_under(tmp_path)
    assert freed == sum(model["bytes"] for model in found.values())
    assert said.endswith(f"freed {freed / 2**20:.2f} MiB\n")
    assert fetch_model(REPO).is_file()


def test_rm_of_a_link_leaves_the_users_own_file(run, hub, tmp_path):
    offer(hub, "tiny-Q4_0.gguf")
    (own := tmp_path / "own.gguf").write_text("mine")
    (link := fetch_model(REPO).with_name("tiny-Q8_0.gguf")).symlink_to(own)
    assert run("rm", f"{REPO}:Q8_0").status == 0
    assert own.read_text() == "mine" and not link.is_symlink()


def test_a_repository_that_cannot_be_listed_is_named(run, hub):
    offer(hub, "tiny-Q4_0.gguf")
    path = fetch_model(REPO)
    assert not run("list").err
    path.with_name("tiny-Q8_0.gguf").symlink_to("gone")
    assert "models--owner--tiny is damaged" in run("list").err


def test_a_plan_for_compare_has_the_models_that_compare_would_take(run, hub, tmp_path):
    offer_checkpoint(hub, tmp_path)
    by_name = run("plan", "--for", "compare", REPO, "--quants", f"{REPO}:Q8_0", "--ram", "4GiB")
    by_path = run(
        "plan", "--for", "compare", fetch_unquantized(REPO), "--quants", fetch_model(REPO), "--ram", "4GiB"
    )
    assert (by_name.status, by_name.out) == (0, by_path.out)


def test_llama_cpps_snapshot_is_used_until_the_file_changes(run, hub, tmp_path):
    offer(hub, "tiny-Q4_0.gguf")
    theirs = huggingface_hub.hf_hub_download(REPO, "tiny-Q4_0.gguf", cache_dir=tmp_path / "llama-cache")
    hub.commit = "1" * 40
    assert run("pull", REPO).out.strip() == theirs
    hub.commit, hub.files["tiny-Q4_0.gguf"] = "2" * 40, b"newer"
    assert Path(run("pull", REPO).out.strip()).read_bytes() == b"newer"


@pytest.mark.parametrize("layout", ["owner_tiny_{flat}", "models--owner--tiny/snapshots/{commit}/{file}"])
def test_what_llama_cpp_downloaded_is_not_fetched_again(hub, tmp_path, layout):
    offer(hub, *SHARDS)
    paths = [
        tmp_path / "llama-cache" / layout.format(commit=hub.commit, file=file, flat=file.replace("/", "_"))
        for file in SHARDS
    ]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    assert (fetch_model(REPO), hub.downloads) == (paths[0], [])
    paths[1].unlink()
    assert fetch_model(REPO).read_text() == SHARDS[0]
