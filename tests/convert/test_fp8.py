"""An FP8 checkpoint must convert as the floats that it stands for do."""

import ml_dtypes
import numpy as np
import pytest

from ggrt.converting import convert_folder
from ggrt.errors import ModelError
from ggrt.formats.blocks import TensorType
from tests.convert.checkpoints import CONFIG, random_weights, write_checkpoint

FLOAT8 = {"config_groups": {"group_0": {"weights": {"type": "float", "num_bits": 8}}}}
COMPRESSED = {"quant_method": "compressed-tensors", **FLOAT8}
BLOCKS = {"quant_method": "fp8", "weight_block_size": [40, 28]}  # which leave a partial block each way
# (quantization_config, the ending of a scale's name, the rows and columns of a block, the scale's shape)
SCHEMES = {
    "tensor": ({"quant_method": "fp8"}, "_scale", (192, 96), lambda grid: ()),
    "tensor, by modelopt": (
        {"quant_method": "modelopt", "quant_algo": "FP8"},
        "_scale",
        (192, 96),
        lambda grid: (1,),
    ),
    "channel": (COMPRESSED, "_scale", (1, 96), lambda grid: grid),
    "channel, as a vector": ({"quant_method": "fbgemm_fp8"}, "_scale", (1, 96), lambda grid: grid[:1]),
    "block": (BLOCKS, "_scale_inv", (40, 28), lambda grid: grid),
    "block of no stated size": (COMPRESSED, "_scale", (16, 32), lambda grid: grid),
}
MIXTURE = {"model_type": "olmoe", "num_experts": 3, "num_experts_per_tok": 2, "num_key_value_heads": 4}


def quantized(weights, ending, block, shape_of):
    """(the weights as FP8 with their scales, the floats that those mean)"""
    stored, meant, generator = dict(weights), dict(weights), np.random.default_rng(1)
    for name in (name for name in weights if "_proj" in name):
        stored[name] = codes = (100 * weights[name]).astype(ml_dtypes.float8_e4m3fn)
        *experts, rows, columns = codes.shape
        grid = -(-rows // block[0]), -(-columns // block[1])
        scales = generator.uniform(0.005, 0.02, (*experts, *grid)).astype(np.float32)
        stored[name + ending] = scales.reshape((*experts, *shape_of(grid)))
        stored[name.removesuffix(".weight") + ".input_scale"] = np.ones(1, np.float32)
        row, column = np.ogrid[:rows, :columns]
        meant[name] = codes.astype(np.float32) * scales[..., row // block[0], column // block[1]]
    return stored, meant


def converted(folder, config, weights):
    convert_folder(
        write_checkpoint(folder / "tiny", config, weights=weights), folder / "a.gguf", TensorType.F32
    )
    return (folder / "a.gguf").read_bytes()


def with_stacked_experts():
    weights = {name: values for name, values in random_weights(CONFIG | MIXTURE).items() if "mlp" not in name}
    shapes = {"mlp.experts.gate_up_proj": (3, 192, 64), "mlp.experts.down_proj": (3, 64, 96)}
    shapes |= {"mlp.gate.weight": (3, 64), "self_attn.q_norm.weight": (64,), "self_attn.k_norm.weight": (64,)}
    generator = np.random.default_rng(2)
    return weights | {
        f"model.layers.{block}.{name}": generator.normal(0, 0.2, shape).astype(np.float32)
        for block in range(2)
        for name, shape in shapes.items()
    }


@pytest.mark.parametrize("stacked", [False, True], ids=["dense", "stacked experts"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_scales_are_applied(tmp_path, scheme, stacked):
    settings, *layout = SCHEMES[scheme]
    config, weights = (MIXTURE, with_stacked_experts()) if stacked else ({}, random_weights())
    stored, meant = quantized(weights, *layout)
    ours = converted(tmp_path / "fp8", config | {"quantization_config": settings}, stored)
    assert ours == converted(tmp_path / "floats", config, meant)


@pytest.mark.parametrize(
    ("scale", "message"),
    [
        (None, "q_proj.weight_scale_inv is missing"),
        (np.ones((5, 3), np.float32), r"shape \(5, 3\), which cannot scale weights of \(64, 64\)"),
        (np.ones((0, 3), np.float32), "cannot scale"),
        (np.ones((2, 3), np.uint8), "has type U8"),
        (np.full((2, 3), np.inf, np.float32), "not finite"),
    ],
)
def test_a_faulty_scale_is_refused(tmp_path, scale, message):
    stored, _ = quantized(random_weights(), *SCHEMES["block"][1:])
    stored["model.layers.1.self_attn.q_proj.weight_scale_inv"] = scale
    with pytest.raises(ModelError, match=message):
        converted(
            tmp_path, {"quantization_config": BLOCKS}, {k: v for k, v in stored.items() if v is not None}
        )
