"""Every name must give every tensor the type that llama-quantize gives it."""

import re
import subprocess

import numpy as np
import pytest

from ggrt.errors import InputError
from ggrt.formats.blocks import TensorType
from ggrt.formats.imatrix import Entry, Imatrix
from ggrt.quantizing.choosing import refuse_guessing, types_of_mix
from ggrt.quantizing.matrices import matrices_of
from ggrt.quantizing.mixes import Mix
from ggrt.runtime.header import Header
from tests.formats.saving import save_imatrix
from tests.outside import llama_cpp
from tests.tiny.builder import TinyModel
from tests.tiny.families import TinyGemma4, TinyLatent
from tests.tiny.hybrids import HybridModel

WIDE = {"width": 256, "feed_forward": 256, "head_size": 32, "weight_type": TensorType.F16}
_F16 = {"width": 256, "value_size": 256, "expert_width": 256, "experts": 3, "weight_type": TensorType.F16}
MODELS = {
    "grouped": TinyModel(blocks=17, **WIDE),
    "tied": TinyModel(blocks=9, kv_heads=4, tied=True, **WIDE),
    "70B": TinyModel(blocks=80, **WIDE | {"feed_forward": 32, "head_size": 8}),
    "4 experts": TinyModel(blocks=8, kv_heads=4, experts=4, **WIDE),
    "8 experts": TinyModel(blocks=3, experts=8, **WIDE),
    "shared expert": TinyModel("qwen2moe", blocks=8, experts=2, shared_expert=256, **WIDE),
    "falcon": TinyModel("falcon", blocks=16, kv_heads=1, **WIDE),
    "fused": TinyModel("phi3", blocks=8, **WIDE),
    "latent": TinyLatent(blocks=3, drafting_blocks=1, head_size=96, latent=256, one_matrix=True, **_F16),
    "by heads": TinyLatent(head_size=96, latent=256, query_rank=32, fused_experts=True, **_F16),
    "gemma4": TinyGemma4(
        blocks=8, full_size=64, shared_blocks=2, own_embedding=32, keys_as_values=True, **WIDE
    ),
    "delta net": HybridModel(blocks=9, drafts=1, scan_heads=8, **WIDE),
    "one branch": HybridModel("nemotron_h", 17, pattern="R-A-", scan_heads=8, scan_head_size=64, **WIDE),
    "convolutions": HybridModel("lfm2moe", 8, pattern="RA", experts=3, dense_blocks=2, **WIDE),
    "small blocks": TinyModel("gpt2", blocks=8, kv_heads=8, tied=True),
}


def their_types(path, mix, *flags):
    """Of the tensors that it would convert, and whether it would refuse to without an imatrix."""
    command = [llama_cpp("llama-quantize"), "--dry-run", *flags, path, mix.name]
    log = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    found = re.findall(r"^\[ *\d+/ *\d+\] +(\S+) .*-> +[\d.]+ MiB \((\w+)\)", log, re.MULTILINE)
    return {name: kind.upper() for name, kind in found}, "will require an imatrix" in log


def our_types(model, mix, **options):
    types = types_of_mix(mix, model.hyperparameters, matrices_of(model), **options)
    try:
        refuse_guessing(mix, types, dry_run=False)
        refused = False
    except InputError:
        refused = not options["calibrated"]
    assert mix.needs_importance or not refused
    return {matrix.name: kind.name for matrix, kind in types.items() if kind is not matrix.type}, refused


@pytest.mark.parametrize("name", MODELS)
def test_names_mean_what_they_do_to_llama_quantize(name):
    path = MODELS[name].path
    model = Header.read(path)
    for mix in Mix:
        assert our_types(model, mix, calibrated=False) == their_types(path, mix), mix


def test_an_imatrix_changes_some_mixes_and_pure_undoes_them(tmp_path):
    path = MODELS["grouped"].path
    model = Header.read(path)
    entries = {m.name: Entry(np.ones((1, m.columns)), np.ones(1)) for m in matrices_of(model)}
    save_imatrix(tmp_path / "imatrix.gguf", Imatrix(entries, ("text",), 1), "gguf")
    for mix in (Mix.Q4_0, Mix.Q5_0, Mix.IQ4_NL, Mix.IQ4_XS, Mix.IQ3_XXS):
        expected = their_types(path, mix, "--imatrix", tmp_path / "imatrix.gguf")
        assert our_types(model, mix, calibrated=True) == expected != their_types(path, mix)
    assert our_types(model, Mix.Q3_K_L, calibrated=False, pure=True) == their_types(
        path, Mix.Q3_K_L, "--pure"
    )
