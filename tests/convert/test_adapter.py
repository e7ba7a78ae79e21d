"""Converting a PEFT adapter. It must act on its converted base as merging it into the checkpoint does."""

import json
import re

import numpy as np
import pytest
from safetensors.numpy import save_file

from ggrt.cli import run
from ggrt.converting import convert_folder
from ggrt.formats.blocks import TensorType
from ggrt.formats.gguf_file import read_gguf
from ggrt.runtime.header import Header
from ggrt.runtime.settings import Corrections, Lora
from tests.convert.checkpoints import random_weights, write_checkpoint
from tests.convert.families import TOLERANCE, log_probabilities, write_case
from tests.convert.test_families import weights_of
from tests.reference.backend import NumpyBackend

PREFIX = "base_model.model."
Q = f"{PREFIX}model.layers.0.self_attn.q_proj"


def draw_adapter(weights, targets=".", rank=lambda module: 4, transposed="^$"):
    """Return PEFT's tensors, and each module's product. `transposed` finds GPT-2's kind of matrix."""
    rng, tensors, products = np.random.default_rng(0), {}, {}
    for name, values in weights.items():
        module = name.removesuffix(".weight")
        if module == name or values.ndim != 2 or not re.search(targets, module):
            continue
        lookup = bool(re.search("embed|wte", module))
        flipped = lookup or re.search(transposed, module)
        outputs, inputs = values.shape[::-1] if flipped else values.shape
        a = rng.normal(0, 0.1, (rank(module), inputs)).astype(np.float32)
        b = rng.normal(0, 0.1, (outputs, rank(module))).astype(np.float32)
        endings = ("lora_embedding_A", "lora_embedding_B") if lookup else ("lora_A.weight", "lora_B.weight")
        tensors |= {f"{PREFIX}{module}.{ending}": half for ending, half in zip(endings, (a, b), strict=True)}
        products[module] = (b @ a).T if flipped else b @ a
    return tensors, products


def write_adapter(folder, tensors, **config):
    folder.mkdir()
    usual = {"peft_type": "LORA", "r": 4, "lora_alpha": 6, "use_dora": False, "modules_to_save": None}
    (folder / "adapter_config.json").write_text(json.dumps(usual | config))
    save_file(
        {name: values for name, values in tensors.items() if values is not None},
        folder / "adapter_model.safetensors",
    )
    return folder


def convert(*arguments):
    return run(["convert", *map(str, arguments)])


def assert_acts_as_merged(tmp_path, name, scale=lambda module: 1.5, config=(), **drawing):
    weights = {key: values.astype(np.float32) for key, values in weights_of(name).items()}
    tensors, products = draw_adapter(weights, **drawing)
    changed = {
        f"{m}.weight": weights[f"{m}.weight"] + np.float32(scale(m)) * each for m, each in products.items()
    }
    for label, own in ("base", weights), ("merged", weights | changed):
        convert_folder(
            write_case(tmp_path / label, name, weights=own), tmp_path / f"{label}.gguf", TensorType.F32
        )
    adapter = write_adapter(
        tmp_path / "adapter", tensors, base_model_name_or_path=str(tmp_path / "base"), **dict(config)
    )
    assert convert(adapter, "-o", tmp_path / "adapter.gguf") == 0
    adapted = Header.read(tmp_path / "base.gguf", Corrections(loras=(Lora(tmp_path / "adapter.gguf"),)))
    plain, found, expected = (
        log_probabilities(each, NumpyBackend())
        for each in (tmp_path / "base.gguf", adapted, tmp_path / "merged.gguf")
    )
    assert np.sqrt(np.mean((found - expected) ** 2)) <= TOLERANCE < np.abs(plain - expected).mean() / 100


@pytest.mark.parametrize(
    ("name", "drawing"),
    [
        ("llama", {}),
        ("phi3", {}),
        ("mixtral", {}),
        ("baichuan 7B", {"targets": r"\.[01]\."}),
        ("falcon 40B", {"targets": r"\.h\."}),
        ("gpt2", {"targets": r"h\.", "transposed": "."}),
        ("qwen3_5_text", {"targets": r"layers\."}),
        ("gemma3", {"targets": r"layers\."}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_adapter_acts_as_if_merged(tmp_path, name, drawing):
    assert_acts_as_merged(tmp_path, name, **drawing)


def test_rank_stabilised_scaling_and_patterns(tmp_path):
    def rank(module):
        return 9 if module.endswith("v_proj") else 4

    def scale(module):
        return (2 if module.endswith("1.mlp.up_proj") else 6) / rank(module) ** 0.5

    config = {
        "use_rslora": True,
        "rank_pattern": {"v_proj": 9},
        "alpha_pattern": {r"1\.mlp.up_proj": 2, "proj": 99},
    }
    assert_acts_as_merged(tmp_path, "llama", scale, config, rank=rank)


def test_the_type_is_f32_unless_another_is_asked_for(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    base, adapter = (
        write_checkpoint(tmp_path / "base"),
        write_adapter(tmp_path / "tuned", draw_adapter(random_weights())[0]),
    )
    for flags, name, types in ([], "F32", {"F32"}), (["--outtype", "q8_0"], "Q8_0", {"Q8_0", "F16"}):
        assert convert(adapter, "--base", base, *flags) == 0
        assert {tensor.type.name for tensor in read_gguf(f"tuned-{name}.gguf").tensors.values()} == types


@pytest.mark.parametrize(
    ("config", "tensors", "cause"),
    [
        ({"use_dora": True}, {}, "has DoRA"),
        ({"peft_type": "IA3"}, {}, "'IA3' in place of LoRA"),
        ({"bias": "all"}, {}, "has biases"),
        ({"modules_to_save": ["lm_head"]}, {}, "whole modules"),
        ({"alora_invocation_tokens": [1]}, {}, "activation by tokens"),
        ({"init_lora_weights": "pissa"}, {}, "a base that 'pissa' has changed"),
        ({"alpha_pattern": {"(": 1}}, {}, "simple regular expressions"),
        ({"lora_alpha": "16"}, {}, "'lora_alpha' must be"),
        ({"base_model_name_or_path": "/no/such/folder"}, {}, "give --base FOLDER"),
        ({}, {f"{Q}.lora_B.weight": None}, "q_proj.lora_B.weight is missing"),
        ({}, {f"{Q}.lora_B.weight": np.ones((63, 4), "f4")}, "has shape (63, 4)"),
        ({}, {f"{Q}.lora_B.weight": np.full((64, 4), np.inf, "f4")}, "not finite"),
        (
            {},
            {f"{Q}.lora_magnitude_vector": np.ones(64, "f4")},
            "lora_magnitude_vector' is not half of a pair",
        ),
        (
            {},
            {f"{PREFIX}model.embed_tokens.base_layer.weight": np.ones((273, 64), "f4")},
            "has shape (273, 64)",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused(tmp_path, capfd, config, tensors, cause):
    config = {"base_model_name_or_path": str(write_checkpoint(tmp_path / "base"))} | config
    adapter = write_adapter(tmp_path / "adapter", draw_adapter(random_weights())[0] | tensors, **config)
    assert convert(adapter, "-o", tmp_path / "out.gguf") == 1
    assert cause in capfd.readouterr().err and not (tmp_path / "out.gguf").exists()
