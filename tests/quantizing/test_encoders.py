"""The encoders, with the `gguf` package to decode what they write."""

import itertools
import subprocess

import gguf
import numpy as np
import pytest

from ggrt.cpu.isa import available_isas
from ggrt.formats.blocks import TensorType
from ggrt.formats.codebooks import codebook
from ggrt.formats.imatrix import Entry, Imatrix
from ggrt.quantizing.encoders import ENCODED_TYPES, encode, launching
from tests.formats.saving import save_imatrix
from tests.outside import llama_cpp
from tests.tiny.builder import TinyModel

SMALLEST_HALF = 2.0**-24
TYPES = sorted(ENCODED_TYPES, key=lambda tensor_type: tensor_type.code)
BLOCK_TYPES = [tensor_type for tensor_type in TYPES if tensor_type.quantized]


def sample(rows=37, columns=512):
    random = np.random.default_rng(0)
    weights = 0.02 * random.standard_t(8, (rows, columns))
    return weights.astype(np.float32), random.lognormal(0, 1.5, columns).astype(np.float32)


def decoded(data, tensor_type):
    return gguf.dequantize(data, gguf.GGMLQuantizationType(tensor_type.code)).astype(np.float64)


def row_errors(weights, tensor_type, importance, judged_by):
    data = encode(weights, tensor_type, importance).data
    return (decoded(data, tensor_type) - weights) ** 2 @ judged_by


@pytest.fixture(scope="module")
def llama_quantized(tmp_path_factory):
    """llama-quantize's bytes for the sample in every type, each as the ffn_up of a block."""
    folder, (weights, importance) = tmp_path_factory.mktemp("encoders"), sample(rows=64)
    names = {tensor_type: f"blk.{block}.ffn_up.weight" for block, tensor_type in enumerate(BLOCK_TYPES)}
    model = TinyModel(
        blocks=len(names), width=512, feed_forward=64, tensors=dict.fromkeys(names.values(), weights)
    ).write(folder / "in.gguf")
    entries = dict.fromkeys(names.values(), Entry(512 * importance[None].astype(float), np.array([512.0])))
    save_imatrix(folder / "imatrix.gguf", Imatrix(entries, ("sample",), 512), "gguf")
    flags = ["--imatrix", folder / "imatrix.gguf"]
    flags += [word for kind, name in names.items() for word in ("--tensor-type", f"{name}={kind.name}")]
    command = [llama_cpp("llama-quantize"), *flags, model, folder / "out.gguf", "Q8_0", "1"]
    subprocess.run(command, capture_output=True, check=True)
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(folder / "out.gguf").tensors}
    assert all(tensors[name].tensor_type == kind.code for kind, name in names.items())
    return {kind: np.array(tensors[name].data) for kind, name in names.items()}


@pytest.mark.parametrize("tensor_type", TYPES, ids=repr)
def test_the_reported_error_is_that_of_the_bytes(tensor_type):
    weights, importance = sample()
    data, error, energy = encode(weights, tensor_type, importance)
    assert data.shape == (37, tensor_type.row_bytes(512))
    assert error == pytest.approx(((decoded(data, tensor_type) - weights) ** 2 @ importance).sum(), rel=1e-5)
    assert energy == pytest.approx((weights.astype(np.float64) ** 2 @ importance).sum(), rel=1e-9)
    assert error < (0.2 if tensor_type is TensorType.IQ1_S else 0.1) * energy


@pytest.mark.parametrize("tensor_type", BLOCK_TYPES, ids=repr)
def test_the_error_is_below_that_of_llama_quantize(tensor_type, llama_quantized):
    weights, importance = sample(rows=64)
    theirs = (decoded(llama_quantized[tensor_type], tensor_type) - weights) ** 2 @ importance
    assert row_errors(weights, tensor_type, importance, importance).sum() < theirs.sum()


@pytest.mark.parametrize("tensor_type", BLOCK_TYPES, ids=repr)
def test_importance_steers_the_error_and_its_scale_does_not(tensor_type):
    weights, importance = sample()
    steered, even = (row_errors(weights, tensor_type, given, importance) for given in (importance, None))
    # MXFP4 leaves little to steer: its only choice is a power of two.
    assert steered.sum() < (0.98 if tensor_type is TensorType.MXFP4 else 0.9) * even.sum()
    for scale in (2.0**-80, 2.0**80):
        assert np.array_equal(row_errors(weights, tensor_type, importance * scale, importance), steered)
    assert np.array_equal(row_errors(weights, tensor_type, importance * 0, importance), even)


@pytest.mark.parametrize("tensor_type", BLOCK_TYPES, ids=repr)
def test_a_row_does_not_depend_on_its_neighbours(tensor_type):
    weights, importance = sample(rows=300)
    whole = encode(weights, tensor_type, importance).data
    for rows in (slice(5, 6), slice(None, None, -7)):
        assert np.array_equal(encode(weights[rows], tensor_type, importance).data, whole[rows])


@pytest.mark.parametrize("tensor_type", BLOCK_TYPES, ids=repr)
def test_odd_rows_fare_about_as_well_as_usual_ones(tensor_type):
    (usual, other), importance = sample(rows=2)[0], sample()[1]
    # IQ4 has no level for zero, so a spike costs its neighbours something. Here that is not the main cost.
    column, spike = np.arange(512), importance.argmax()
    rows = {
        "zeros": usual * 0,
        "constant": usual * 0 + 0.3,
        "negative constant": usual * 0 - 0.3,
        "positive": abs(usual),
        "negative": -abs(usual),
        "far from zero": usual + 5,
        "two values": np.sign(usual),
        "one spike": np.where(column == spike, 3.0, 0),
        "a spike among others": np.where(column == spike, -300.0, usual),
        "empty groups": np.where(column // 32 % 2, usual, 0),
        "groups of many sizes": usual * 4.0 ** (column // 32 % 4),
        "small": other / 30,
        "large": other / abs(other).max() * 60000,
    }
    weights = np.array(list(rows.values()), np.float32)
    shares = row_errors(sample()[0], tensor_type, importance, importance) / (sample()[0] ** 2 @ importance)
    allowed = 3 * shares.mean() * (weights.astype(np.float64) ** 2 @ importance)
    errors = row_errors(weights, tensor_type, importance, importance)
    assert [name for name, within in zip(rows, errors <= allowed, strict=True) if not within] == []


@pytest.mark.parametrize("tensor_type", TYPES, ids=repr)
def test_weights_of_any_size_stay_finite_and_are_no_worse_than_zeros(tensor_type):
    scales = 10.0 ** np.arange(-44, 39, 2)
    weights, importance = sample(rows=len(scales))
    weights = (weights * scales[:, None]).astype(np.float32)
    importance[::3] = 0
    errors = row_errors(weights, tensor_type, importance, importance)
    assert np.all(errors <= (weights.astype(np.float64) ** 2 + SMALLEST_HALF**2) @ importance)


@pytest.mark.parametrize("tensor_type", BLOCK_TYPES, ids=repr)
def test_columns_that_the_text_never_used_lose_at_most_two_bits(tensor_type):
    weights, _ = sample()
    used = (np.arange(512) % 32 == 0).astype(np.float32)
    steered, even = (row_errors(weights, tensor_type, given, 1 - used).sum() for given in (used, None))
    assert steered < 4**2 * even


@pytest.mark.parametrize("tensor_type", [TensorType.Q4_0, TensorType.Q3_K], ids=repr)
def test_large_weights_are_favoured_only_where_all_columns_count_alike(tensor_type):
    weights, _ = sample()
    nearly_even = 1 + np.float32(1e-6) * (np.arange(512, dtype=np.float32) % 2)
    blind, informed = (
        (decoded(encode(weights, tensor_type, given).data, tensor_type) - weights) ** 2
        for given in (None, nearly_even)
    )
    large = abs(weights) > 2 * weights.std()
    assert blind[large].sum() < 0.95 * informed[large].sum()
    assert informed.sum() < blind.sum()


def least_error(octet, importance, tensor_type, shifts):
    """By trying every entry of the codebook with every allowed choice of signs, or every shift."""
    grid = codebook(tensor_type).astype(np.float64)
    if shifts:
        return min(((grid + shift - octet) ** 2 @ importance).min() for shift in shifts)
    signs = np.array(list(itertools.product((1, -1), repeat=grid.shape[1])))
    by_parity = [0, np.inf]  # the least error so far with an even and an odd number of minus signs
    for run, counts in zip(*(each.reshape(-1, grid.shape[1]) for each in (octet, importance)), strict=True):
        errors = ((signs[:, None] * grid - run) ** 2 @ counts).min(axis=1)
        even, odd = (errors[signs.prod(axis=1) == side].min() for side in (1, -1))
        by_parity = [min(np.add(by_parity, pair)) for pair in ((even, odd), (odd, even))]
    return min(by_parity) if tensor_type in (TensorType.IQ2_S, TensorType.IQ3_S) else by_parity[0]


@pytest.mark.parametrize("name", ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"])
def test_no_octet_could_be_nearer_at_its_step(name):
    tensor_type, (weights, importance) = TensorType[name], sample(rows=1, columns=256)
    importance = np.sqrt(importance)
    stored = decoded(encode(weights, tensor_type, importance).data, tensor_type)
    levels = np.array([1, 7, 9]) / 8 if "IQ1" in name else np.unique(codebook(tensor_type))
    for given, got, counts in zip(
        *(each.reshape(-1, 16) for each in (weights, stored, importance)), strict=True
    ):
        steps = (abs(got).min() / level for level in levels)
        step = next(s for s in steps if np.isclose(abs(got[:, None]) / s, levels).any(axis=1).all())
        shifts = {"IQ1_M": [-1 / 8, 1 / 8], "IQ1_S": [got[0] / step - round(got[0] / step)]}.get(name)
        for octet in slice(8), slice(8, 16):
            least = least_error(given[octet] / step, counts[octet], tensor_type, shifts)
            assert ((got - given) / step)[octet] ** 2 @ counts[octet] == pytest.approx(least, rel=1e-5)


def test_mxfp4_keeps_weights_that_it_can_hold():
    kind = gguf.GGMLQuantizationType.MXFP4
    weights = gguf.dequantize(gguf.quantize(sample()[0], kind), kind)
    assert np.array_equal(decoded(encode(weights, TensorType.MXFP4, None).data, TensorType.MXFP4), weights)


def test_q8_0_never_uses_minus_128():
    blocks = encode(sample()[0], TensorType.Q8_0, None).data.view(np.int8).reshape(-1, 34)
    assert blocks[:, 2:].min() == -127


@pytest.mark.parametrize("tensor_type", [TensorType.Q4_K, TensorType.IQ4_XS, TensorType.IQ2_XXS], ids=repr)
def test_instruction_sets_agree(tensor_type, monkeypatch):
    weights, importance = sample()
    expected = encode(weights, tensor_type, importance).data
    for isa in available_isas():
        monkeypatch.setattr(launching, "chosen_isa", lambda isa=isa: isa)
        assert np.array_equal(encode(weights, tensor_type, importance).data, expected), isa.name


@pytest.mark.parametrize(
    ("columns", "tensor_type", "counted"),
    [(288, TensorType.Q4_K, 288), (256, TensorType.Q4_K, 128), (256, TensorType.TQ2_0, 256)],
)
def test_what_a_kernel_would_read_past_is_refused(columns, tensor_type, counted):
    with pytest.raises(ValueError, match="cannot encode"):
        encode(np.ones((2, columns), np.float32), tensor_type, np.ones(counted, np.float32))
