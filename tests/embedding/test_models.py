"""Tiny checkpoints, converted and run, against transformers and llama.cpp."""

import shutil
import subprocess

import numpy as np
import pytest

from ggrt.arch.pooling import Pooling
from ggrt.converting import convert_folder
from ggrt.cpu.backend import CpuBackend
from ggrt.embedding.embedder import prepare
from ggrt.errors import ModelError
from ggrt.formats.blocks import TensorType
from ggrt.formats.gguf_file import read_gguf
from ggrt.quantizing.mixes import Mix
from ggrt.runtime.header import Header
from ggrt.scheduler.placement import Offload
from tests.convert.quantizing import assert_quantized_as_by_llama_cpp
from tests.embedding.checkpoints import CASES, TEXTS, model_path, recorded, write_case
from tests.embedding.running import assert_close, results
from tests.outside import llama_cpp
from tests.quantizing.test_mixes import our_types, their_types
from tests.reference.backend import NumpyBackend
from tests.tiny.oracle import ONE_OF_EACH

WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_hidden_layers": 3}


@pytest.mark.parametrize("name", CASES)
def test_results_are_transformers(name):
    """The tolerance is a tenth of what the other formula for GELU would change."""
    assert_close(results(model_path(name)), recorded(name), 1e-5)


@pytest.mark.parametrize("layers", range(4))
@pytest.mark.parametrize("name", ["nomic", "cross-encoder", "Qwen3-Reranker"])
def test_any_layers_can_be_on_a_gpu(name, layers):
    gpu = NumpyBackend("GPU")
    found = results(model_path(name), host=NumpyBackend(), offload=Offload((gpu,), layers))
    assert_close(found, recorded(name), 1e-5)
    assert bool(gpu.ran) == bool(layers)


@pytest.mark.parametrize("name", ["bert", "cross-encoder", "qwen3 with no head"])
def test_batching_changes_no_bit(name):
    texts = [TEXTS[index % 3][: 1 + 7 * index % 120] for index in range(50)]
    alone = np.concatenate([results(model_path(name), [text]) for text in texts[:5]])
    together = results(model_path(name), texts, host=CpuBackend(threads=2))
    assert np.array_equal(alone, together[:5])
    assert np.array_equal(results(model_path(name), texts[::-1], micro_batch=23)[::-1], together)


def from_llama_cpp(path, folder, text, pooling):
    """llama-embedding may exit before it has printed everything, so this takes llama-debug's file."""
    command = [llama_cpp("llama-debug"), "-m", path, "-p", text, "--embedding", "--pooling", pooling]
    saving = ["--embd-normalize", "-1", "--save-logits", "--logits-output-dir", folder]
    exact = ["-fa", "off", "-ctk", "f32", "-ctv", "f32", "-dev", "none", "-t", "1", "-c", "512"]
    subprocess.run([*command, *saving, *exact], capture_output=True, check=True)
    return np.fromfile(folder / "llamacpp-model-embeddings.bin", np.float32)


@pytest.mark.parametrize(
    ("name", "pooling"),
    [
        *((name, "mean") for name in ("bert", "nomic", "Qwen3-Reranker")),
        *(("nomic", pooling) for pooling in ("none", "cls", "last")),
        *(("Qwen3-Reranker", pooling) for pooling in ("none", "cls", "last")),
        *((name, "rank") for name in ("three labels", "Qwen3-Reranker")),
    ],
)
def test_llama_cpp_runs_our_files_alike(tmp_path, name, pooling):
    """It looks GELU up in a table of f16, by the other formula. It takes no pair here, but one text."""
    ours = results(model_path(name), TEXTS[-1:], Pooling[pooling.upper()], query=None).ravel()
    theirs = from_llama_cpp(model_path(name), tmp_path, TEXTS[-1], pooling)
    tolerance = 1e-3 if CASES[name].config["model_type"] == "bert" else 1e-5
    assert_close(ours, theirs[: len(ours)] if pooling == "rank" else theirs, tolerance)


@pytest.mark.parametrize("architecture", ["gpt2", "gemma3", "qwen35"])
def test_any_decoder_pools_as_in_llama_cpp(tmp_path, architecture):
    """These have learned positions, a sliding window and recurrent state."""
    model = ONE_OF_EACH[architecture]
    ours = results(model.path, [*TEXTS[:2] * 3, TEXTS[0]], Pooling.MEAN, host=NumpyBackend())
    theirs = from_llama_cpp(shutil.copy(model.path, tmp_path / "model.gguf"), tmp_path, TEXTS[0], "mean")
    assert_close(ours[-1], theirs, 1e-3 if model.layout.gelu else 1e-5)


def test_a_missing_head_is_warned_of(tmp_path, caplog):
    for name in ("bert", "Qwen3-Reranker", "qwen3 with no head"):
        convert_folder(write_case(tmp_path, name), tmp_path / "a.gguf")
        assert ("has no head, so" in caplog.text) == ("no head" in name)


@pytest.mark.parametrize("name", ["nomic", "cross-encoder", "three labels"])
def test_types_are_llama_quantizes(tmp_path, name):
    folder = write_case(tmp_path, name, WIDE)
    for kind in (TensorType.F32, TensorType.Q8_0):
        convert_folder(folder, tmp_path / f"{kind.name}.gguf", kind)
    source = read_gguf(tmp_path / "F32.gguf")
    assert_quantized_as_by_llama_cpp(read_gguf(tmp_path / "Q8_0.gguf"), source, TensorType.Q8_0)
    model = Header.read(source.path, any_kind=True)
    for mix in (Mix.Q2_K, Mix.Q4_K_M, Mix.Q4_0, Mix.F16):
        assert our_types(model, mix, calibrated=False) == their_types(source.path, mix), mix


@pytest.mark.parametrize(("kind", "warns"), [(TensorType.Q8_0, False), (TensorType.Q4_0, True)])
def test_an_encoder_with_few_bits_is_warned_of(tmp_path, caplog, kind, warns):
    convert_folder(write_case(tmp_path, "bert", WIDE), tmp_path / "a.gguf", kind)
    prepare(Header.read(tmp_path / "a.gguf", any_kind=True))
    assert ("use its F16 or Q8_0 file" in caplog.text) == warns


@pytest.mark.parametrize(
    ("name", "config", "files", "message"),
    [
        ("bert", {}, {"modules.json": [{"type": "models.Dense"}]}, "the module 'Dense'"),
        ("bert", {}, {"modules.json": {}}, "not a JSON list"),
        ("bert", {}, {"modules.json": [{"type": "Pooling", "path": "../x"}]}, "a folder beside it"),
        (
            "bert",
            {},
            {"1_Pooling/config.json": {"pooling_mode_max_tokens": True}},
            "the pooling .*max_tokens",
        ),
        ("bert", {}, {"1_Pooling/config.json": {"pooling_mode": ["mean", "cls"]}}, "the pooling"),
        ("bert", {"position_embedding_type": "relative_key"}, {}, "relative_key"),
        ("bert", {"hidden_act": "relu"}, {}, "relu"),
        ("old cased bert", {}, {"vocab.txt": b"a\nb\n"}, "no token '.CLS.'"),
        ("old cased bert", {}, {"vocab.txt": b"a\n" * 72}, "72 tokens and only 71"),
        ("nomic", {"moe_every_n_layers": 2}, {}, "moe_every_n_layers"),
        ("qwen3 with no head", {}, {"modules.json": None}, "lm_head.weight is missing"),
    ],
)
def test_what_a_gguf_cannot_express_is_refused(tmp_path, name, config, files, message):
    with pytest.raises(ModelError, match=message):
        convert_folder(write_case(tmp_path, name, config, files), tmp_path / "a.gguf")
