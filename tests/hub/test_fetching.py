"""fetch_model against a stand-in hub on this machine. tests/convert/test_real_model.py uses the real one."""

import errno
import logging
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from ggrt import download
from ggrt.cli import run
from ggrt.errors import InputError, ModelError
from ggrt.fetching import fetch_config, fetch_model
from ggrt.formats.gguf_file import read_gguf
from ggrt.hub import HubUnavailableError
from ggrt.hub.choosing import choose_gguf
from tests.convert.checkpoints import OLD_FILES
from tests.embedding.checkpoints import write_case
from tests.hub.server import COMMIT, REPO, offer, offer_checkpoint, point_at, refusal


@pytest.mark.parametrize(
    ("names", "tag", "chosen"),
    [
        (["m-F16.gguf", "m-Q8_0.gguf", "m-q4_k_m.gguf"], "", "m-q4_k_m.gguf"),
        (["m-F16.gguf", "m.Q8_0.gguf"], "", "m.Q8_0.gguf"),
        (["m-BF16.gguf", "m-IQ1_S.gguf", "m-Q4_K_S.gguf", "m-Q5_K_M.gguf"], "", "m-Q4_K_S.gguf"),
        (["m-BF16.gguf", "m-Q3_K_M.gguf", "m-Q5_K_M.gguf", "m-Q6_K.gguf"], "", "m-Q5_K_M.gguf"),
        (["BF16/m-BF16.gguf", "m-7B-IQ1_S.gguf", "m-7B-IQ3_M.gguf"], "", "m-7B-IQ3_M.gguf"),
        (["a-IQ1_S.gguf", "m-F16.gguf"], "", "m-F16.gguf"),
        (["README.md", "imatrix.gguf", "mmproj-Q8_0.gguf", "z.gguf"], "", "z.gguf"),
        (["m-BF16.gguf", "mmproj-F16.gguf", "z-F16.gguf"], ":f16", "z-F16.gguf"),
        (["m-Q4_0_4_4.gguf", "m-IQ4_0.gguf", "small/m_Q4_0.gguf"], ":Q4_0", "small/m_Q4_0.gguf"),
        (["m-Q4_K_M-00001-of-00002.gguf", "m-Q4_K_M.gguf"], "", "m-Q4_K_M.gguf"),
        (["m-MTP-Q4_K_M.gguf", "m-MTP-Q8_0.gguf", "mtp-m-Q4_K_M.gguf"], "", "m-MTP-Q4_K_M.gguf"),
        (["m-imatrix.gguf", "m-IQ2_XS-imatrix.gguf"], "", "m-IQ2_XS-imatrix.gguf"),
        (["m-Q8_0.gguf", "m-MTP-Q8_0.gguf"], ":mtp-q8_0", "m-MTP-Q8_0.gguf"),
        (["m-F16.gguf", "m-lora-merged-Q4_K_M.gguf"], ":Q4_K_M", "m-lora-merged-Q4_K_M.gguf"),
        (["m-F16.gguf", "m-MTP-Q4_K_M.gguf", "mtp-m-Q4_K_M.gguf"], ":Q4_K_M", "m-MTP-Q4_K_M.gguf"),
        (["m-F16.gguf", "imatrix/m-IQ2_XS.gguf"], ":IQ2_XS", "imatrix/m-IQ2_XS.gguf"),
        (["m-LoRA-Q8_0.gguf", "m-MTP-Q8_0.gguf", "z-Q8_0.gguf"], ":Q8_0", "z-Q8_0.gguf"),
        (["m-F16.gguf", "m-LoRA-Q8_0.gguf", "m-MTP-Q8_0.gguf"], "", "m-F16.gguf"),
        (["m-F16.gguf", "m-LoRA-Q8_0.gguf", "m-MTP-Q8_0.gguf"], ":m-LoRA-Q8_0", "m-LoRA-Q8_0.gguf"),
    ],
)
def test_choosing_a_gguf(hub, names, tag, chosen):
    offer(hub, *names)
    assert fetch_model(REPO + tag).read_text() == chosen
    assert hub.downloads == [chosen]


COMPANIONS = [
    *(f"{kind}-m-Q8_0.gguf" for kind in ("eagle3", "dflash", "dspark", "mtp", "mmproj", "imatrix", "draft")),
    *(f"m-{kind}-Q8_0.gguf" for kind in ("EAGLE3", "DFlash")),
    *("MTP/m-Q8_0.gguf", "m-Q8_0.imatrix.gguf", "m.mmproj-Q8_0.gguf", "ggml-vocab-m.gguf"),
]


@pytest.mark.parametrize("companion", COMPANIONS)
def test_a_companion_is_never_chosen(companion):
    assert choose_gguf([companion, "z-Q8_0.gguf"], "Q8_0") == ["z-Q8_0.gguf"]
    assert choose_gguf([companion, "z-MXFP4.gguf"], "") == ["z-MXFP4.gguf"]
    assert choose_gguf([companion, "z-MXFP4.gguf"], "Q8_0") == []
    assert choose_gguf([companion, "model.safetensors"], "") == []


def test_the_shards_of_a_doubtful_name_count_as_one_model():
    shards = [f"m-MTP-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
    assert choose_gguf(["m-F16.gguf", *shards], "Q8_0") == shards


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["m-LoRA-Q8_0.gguf", "m-MTP-Q8_0.gguf"], "several Q8_0 files .* as in :m-LoRA-Q8_0$"),
        (["eagle3-m-Q8_0.gguf", "m-MTP-Q6_K.gguf"], "Q8_0 only in .* eagle3-m-Q8_0.gguf; .* F16, Q6_K$"),
    ],
)
def test_a_quant_that_is_passed_over_is_not_said_to_be_missing(hub, names, message):
    offer(hub, "m-F16.gguf", *names)
    refusal(f"{REPO}:Q8_0", InputError, message)


def noted_by_version_1(tmp_path, file):
    path = tmp_path / "hub-cache/models--owner--tiny-lora/snapshots" / COMMIT / file
    note = tmp_path / "cache/models" / REPO / "default.path"
    for each, content in ((path, file), (note, str(path))):
        each.parent.mkdir(parents=True)
        each.write_text(content)
    return path


@pytest.mark.parametrize("wrong", ["eagle3-m-Q8_0.gguf", "MTP/m-Q8_0.gguf"])
def test_a_wrong_choice_that_was_remembered_is_made_again(hub, tmp_path, wrong):
    noted_by_version_1(tmp_path, wrong)
    offer(hub, wrong, "m-MXFP4.gguf")
    assert fetch_model(REPO).name == "m-MXFP4.gguf"


def test_a_right_choice_that_was_remembered_is_kept(hub, tmp_path):
    path = noted_by_version_1(tmp_path, "small/m-Q8_0.gguf")
    assert (fetch_model(REPO), hub.requests) == (path, [])


def test_a_doubtful_name_that_proved_to_be_the_model_is_remembered(hub):
    offer(hub, "m-MTP-Q8_0.gguf")
    path, requests = fetch_model(REPO), len(hub.requests)
    assert (fetch_model(REPO), len(hub.requests)) == (path, requests)


def test_an_adapters_base_costs_only_its_config_and_only_once(hub):
    offer(hub, "config.json", "model.safetensors")
    folder, requests = fetch_config(REPO), len(hub.requests)
    assert [path.name for path in folder.iterdir()] == ["config.json"]
    assert (fetch_config(REPO), len(hub.requests)) == (folder, requests)


def test_a_name_that_leads_out_of_the_cache_is_not_a_file(hub):
    offer(hub, "../../m-Q4_K_M.gguf", "/m-Q4_K_M.gguf", "C:\\m-Q4_K_M.gguf", "m-Q8_0.gguf")
    assert fetch_model(REPO).name == "m-Q8_0.gguf"


def test_every_shard_is_downloaded_and_a_lost_one_again(hub):
    shards = [f"Q4_K_M/m-Q4_K_M-0000{number}-of-00003.gguf" for number in (1, 2, 3)]
    offer(hub, "m-Q8_0.gguf", *shards)
    first = fetch_model(REPO)
    assert (first.read_text(), hub.downloads) == (shards[0], shards)
    last = first.parent.parent / shards[2]
    last.unlink()
    assert fetch_model(REPO) == first
    assert last.read_text() == shards[2]


def test_a_download_reports_and_prints_nothing(hub, caplog, capfd):
    offer(hub, "m.gguf")
    calls = []
    with caplog.at_level(logging.INFO, "ggrt"):
        fetch_model(REPO, lambda *call: calls.append(call))
    assert calls == [(6, 6)]
    assert f"downloading m.gguf from {REPO}" in caplog.text
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("shards", [1, 2])
def test_safetensors_are_converted_and_only_what_is_needed_is_downloaded(hub, tmp_path, shards):
    offer_checkpoint(hub, tmp_path, shards=shards)
    needed = sorted([*hub.files, "README.md"])
    offer(hub, "README.md", "pytorch_model.bin", "consolidated.safetensors", "onnx/config.json")
    path = fetch_model(REPO)
    assert path == tmp_path / "cache/models/owner/tiny/tiny-Q8_0.gguf"
    assert read_gguf(path).metadata["general.name"] == "Tiny"
    assert read_gguf(fetch_model(f"{REPO}:q4_0")).tensors["token_embd.weight"].type.name == "Q4_0"
    assert sorted(hub.downloads) == needed


def test_an_encoder_is_converted_to_f16_unless_a_type_is_named(hub, tmp_path):
    folder = write_case(tmp_path, "cross-encoder")
    hub.files |= {path.name: path.read_bytes() for path in folder.iterdir()}
    path, requests = fetch_model(REPO), len(hub.requests)
    assert read_gguf(path).tensors["token_embd.weight"].type.name == "F16"
    assert (fetch_model(REPO), fetch_model(f"{REPO}:F16"), len(hub.requests)) == (path, path, requests)
    assert (fetch_model(f"{REPO}:Q8_0").name, fetch_model(REPO)) == ("tiny-Q8_0.gguf", path)


def test_a_tokenizer_in_the_older_files_is_downloaded_too(hub, tmp_path):
    offer_checkpoint(hub, tmp_path, files=OLD_FILES)
    assert read_gguf(fetch_model(REPO)).metadata["tokenizer.ggml.eos_token_id"] == 259


def test_a_gguf_is_preferred_but_a_missing_type_is_converted(hub, tmp_path):
    offer_checkpoint(hub, tmp_path)
    offer(hub, "m-Q8_0.gguf")
    assert fetch_model(REPO).name == "m-Q8_0.gguf"
    assert fetch_model(f"{REPO}:F16").name == "tiny-F16.gguf"


def test_an_unknown_architecture_is_refused_before_its_weights_are_downloaded(hub, tmp_path):
    offer_checkpoint(hub, tmp_path, {"model_type": "t5"})
    refusal(REPO, ModelError, "cannot convert the architecture 't5'")
    assert "model.safetensors" not in hub.downloads


@pytest.mark.parametrize("has_gguf", [False, True])
def test_a_second_call_needs_neither_the_network_nor_the_hub_client(hub, tmp_path, has_gguf):
    offer(hub, "m.gguf") if has_gguf else offer_checkpoint(hub, tmp_path)
    path = fetch_model(REPO)
    script = (
        "import sys; sys.modules['huggingface_hub'] = sys.modules['numpy'] = None\n"
        f"from ggrt.fetching import fetch_model; print(fetch_model({REPO!r}))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == str(path)


def test_a_deleted_download_is_fetched_again(hub, tmp_path):
    offer(hub, "m.gguf")
    fetch_model(REPO)
    shutil.rmtree(tmp_path / "hub-cache")
    assert fetch_model(REPO).read_text() == "m.gguf"


@pytest.mark.parametrize(
    "spec", ["", "tiny", "a/b/c", "../tiny", "a/..", "a--b/c", "a/b.git", "a/b:", "a/b:../c", "a/b\n", "é/b"]
)
def test_bad_specs(hub, spec):
    refusal(spec, InputError, "is not OWNER/NAME")


def test_an_unknown_quant_lists_the_known(hub, tmp_path):
    offer(hub, "Qwen2-Q4_K_M.gguf", "qwen2.iq4_nl.gguf", "mmproj-f32.gguf")
    refusal(f"{REPO}:Q9", InputError, "has no Q9; choose one of IQ4_NL, Q4_K_M$")
    hub.files.clear()
    offer_checkpoint(hub, tmp_path)
    refusal(
        f"{REPO}:TQ1_0", InputError, "has no TQ1_0; choose one of BF16, F16, F32, IQ3_M, IQ3_S, .*, Q8_0$"
    )


@pytest.mark.parametrize("name", ["IQ1_S", "IQ3_XS", "Q2_K_S"])
def test_a_checkpoint_is_not_made_into_a_type_that_needs_calibration(hub, tmp_path, name):
    offer_checkpoint(hub, tmp_path)
    refusal(f"{REPO}:{name}", InputError, f"{name} needs calibration; .*ggrt quantize -f")


def test_a_checkpoint_is_quantized_to_a_mix(hub, tmp_path):
    offer_checkpoint(hub, tmp_path)
    path = fetch_model(f"{REPO}:q5_1")
    assert [each.name for each in path.parent.iterdir()] == ["tiny-Q5_1.gguf"]
    assert run(["quantize", str(fetch_model(f"{REPO}:F32")), str(tmp_path / "direct.gguf"), "Q5_1"]) == 0
    assert path.read_bytes() == (tmp_path / "direct.gguf").read_bytes()
    assert read_gguf(path).tensors["blk.0.attn_q.weight"].type.name == "Q5_1"


@pytest.mark.parametrize("quant", ["Q5_1", "F16"])
def test_what_a_killed_conversion_left_is_cleared(hub, tmp_path, quant):
    offer_checkpoint(hub, tmp_path)
    left = tmp_path / f"cache/models/{REPO}/.tiny-{quant}.gguf.k1lled.partial"
    left.mkdir(parents=True)
    (left / "exact.gguf").touch()
    path = fetch_model(f"{REPO}:{quant}")
    assert list(path.parent.iterdir()) == [path]


def test_runs_that_start_together_download_and_convert_once(hub, tmp_path, caplog):
    offer_checkpoint(hub, tmp_path)
    with caplog.at_level(logging.INFO, "ggrt"), ThreadPoolExecutor(3) as pool:
        (path,) = set(pool.map(fetch_model, [REPO] * 3))
    assert read_gguf(path).tensors and caplog.text.count("converting") == 1
    assert sorted(hub.downloads) == sorted(hub.files)


def test_repositories_with_nothing_to_run(hub):
    offer(hub, "config.json", "pytorch_model.bin")
    refusal(REPO, ModelError, "has no GGUF and no safetensors model")
    offer(hub, "eagle3-m-Q8_0.gguf")
    refusal(REPO, ModelError, "has only files that go with a model, such as eagle3-m-Q8_0.gguf")
    offer(hub, "m-Q8_0-00001-of-00003.gguf", "m-Q8_0-00003-of-00003.gguf")
    refusal(REPO, ModelError, "lacks the shard m-Q8_0-00002-of-00003.gguf")
    assert not hub.downloads


def test_an_unknown_repository_leaves_nothing_behind(hub, tmp_path):
    refusal("owner/absent", ModelError, "owner/absent is not on the hub")
    assert not (tmp_path / "cache/models/owner").exists()


def test_a_gated_repository(hub):
    offer(hub, "m.gguf")
    hub.gated = True
    refusal(REPO, ModelError, "is gated; accept its terms")


def test_no_network(hub, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        point_at(monkeypatch, deaf.getsockname()[1])
        refusal(REPO, HubUnavailableError, "cannot reach the hub")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        refusal(REPO, HubUnavailableError, "HF_HUB_OFFLINE is set")


def test_a_read_only_cache_is_found_before_a_conversions_download(hub, tmp_path, monkeypatch):
    def read_only(**options):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    offer_checkpoint(hub, tmp_path)
    monkeypatch.setattr(tempfile, "TemporaryFile", read_only)
    refusal(REPO, InputError, "Read-only file system; .*set GGRT_CACHE")
    assert not hub.downloads


@pytest.mark.parametrize(("folder", "variable"), [("cache", "GGRT_CACHE"), ("hub-cache", "HF_HUB_CACHE")])
def test_a_file_in_the_place_of_a_cache(hub, tmp_path, folder, variable):
    offer_checkpoint(hub, tmp_path)
    (tmp_path / folder).touch()
    refusal(REPO, InputError, f"cannot write to .*set {variable}")


def test_a_gguf_needs_no_cache_of_ggrts_own(hub, tmp_path):
    offer(hub, "m.gguf")
    (tmp_path / "cache").touch()
    assert fetch_model(REPO).read_text() == "m.gguf"


def test_a_full_disk_is_found_before_the_download(hub, monkeypatch):
    offer(hub, "m.gguf")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0))
    refusal(REPO, InputError, "No space left on device; free some space")
    assert not hub.downloads


def test_the_api_downloads_and_lets_a_callback_stop_it(hub):
    def stop(done, total):
        raise ValueError("enough")

    offer(hub, "tiny-Q4_0.gguf")
    with pytest.raises(ValueError, match="enough"):
        download(REPO, progress=stop)
    reports = []
    assert download(REPO, progress=lambda *at: reports.append(at)).read_text() == "tiny-Q4_0.gguf"
    assert reports[-1] == (14, 14)
