import math
import sys

import gguf
import numpy as np
import pytest

from ggrt.converting import OUTPUT_TYPES, convert_folder
from ggrt.errors import InputError, ModelError
from ggrt.formats.blocks import TensorType
from ggrt.formats.gguf_file import read_gguf
from tests.convert.checkpoints import CONFIG, random_weights, write_checkpoint
from tests.convert.quantizing import assert_quantized_as_by_llama_cpp, floats

LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "original_max_position_embeddings": 256}
INDEX = "model.safetensors.index.json"


def convert(tmp_path, config=(), tensor_type=TensorType.F32, **options):
    destination = tmp_path / f"{tensor_type.name}.gguf"
    convert_folder(write_checkpoint(tmp_path / "tiny", config, **options), destination, tensor_type)
    return read_gguf(destination)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_every_tensor_arrives_under_its_gguf_name(tmp_path, dtype):
    config = CONFIG | {"attention_bias": True, "mlp_bias": True, "head_dim": 8}
    weights = random_weights(config, dtype)
    stale = {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(4, np.float32)}
    tensors = convert(tmp_path, config, weights=weights | stale).tensors
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    assert len(tensors) == len(weights)
    for source, values in weights.items():
        if "q_proj" in source or "k_proj" in source:
            values = values[
                [head + row for head in range(0, len(values), 8) for row in (0, 4, 1, 5, 2, 6, 3, 7)]
            ]
        converted = floats(tensors[names.get_name(source, (".weight", ".bias"))])
        np.testing.assert_array_equal(converted, values.astype(np.float32), source)


def test_metadata(tmp_path):
    metadata = convert(tmp_path, {"model_type": "mistral", "head_dim": 32}, TensorType.Q8_0).metadata
    assert {key: value for key, value in metadata.items() if not key.startswith("tokenizer.")} == {
        "general.architecture": "llama",
        "general.type": "model",
        "general.name": "Tiny",
        "general.size_label": "121K",
        "general.file_type": 7,
        "general.quantization_version": 2,
        "llama.block_count": 2,
        "llama.context_length": 512,
        "llama.vocab_size": 272,
        "llama.embedding_length": 64,
        "llama.feed_forward_length": 96,
        "llama.attention.head_count": 4,
        "llama.attention.head_count_kv": 2,
        "llama.attention.key_length": 32,
        "llama.attention.value_length": 32,
        "llama.attention.layer_norm_rms_epsilon": float(np.float32(1e-5)),
        "llama.attention.sliding_window": 4096,  # transformers' default for a Mistral
        "llama.rope.dimension_count": 32,
        "llama.rope.freq_base": 50000.0,
    }


@pytest.mark.parametrize(
    "config",
    [
        {"rope_scaling": {"type": "linear", "factor": 4}},
        {"rope_scaling": {"rope_type": "linear", "factor": 4}},
        {"rope_theta": None, "rope_parameters": {"rope_type": "linear", "factor": 4, "rope_theta": 50000}},
    ],
)
def test_linear_rope(tmp_path, config):
    metadata = convert(tmp_path, config).metadata
    rope = [metadata[f"llama.rope.{key}"] for key in ("freq_base", "scaling.type", "scaling.factor")]
    assert rope == [50000, "linear", 4]


@pytest.mark.parametrize(
    "config",
    [{"rope_scaling": LLAMA3}, {"rope_theta": None, "rope_parameters": LLAMA3 | {"rope_theta": 50000}}],
)
def test_llama3_rope(tmp_path, config):
    model = convert(tmp_path, config, TensorType.Q4_0)
    third = (
        256 / (2 * math.pi * 50000 ** (4 / 16)) - 1
    ) / 3  # of 8 frequencies, only it lies between the limits
    expected = [1, 1, 1 / ((1 - third) / 32 + third), 32, 32, 32, 32, 32]
    np.testing.assert_allclose(floats(model.tensors["rope_freqs.weight"]), expected, rtol=1e-6)
    assert "llama.rope.scaling.type" not in model.metadata


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"hidden_size": 256}, {"token_embd": "Q4_0", "output": "Q6_K", "blk.0.ffn_down": "Q4_0"}),
        ({"hidden_size": 256, "tie_word_embeddings": True}, {"token_embd": "Q6_K", "output_norm": "F32"}),
        ({"tie_word_embeddings": True}, {"token_embd": "Q8_0", "blk.0.attn_q": "Q4_0"}),
        ({"hidden_size": 40}, {"output": "F16", "blk.0.ffn_up": "F16", "blk.0.ffn_down": "Q4_0"}),
    ],
)
def test_types_in_a_q4_0_file(tmp_path, config, expected):
    tensors = convert(tmp_path, config, TensorType.Q4_0).tensors
    assert {name: tensors[f"{name}.weight"].type.name for name in expected} == expected


@pytest.mark.parametrize("tensor_type", [TensorType.F16, TensorType.BF16, TensorType.Q8_0, TensorType.Q4_0])
@pytest.mark.parametrize(
    "config", [{"hidden_size": 256}, {"tie_word_embeddings": True, "attention_bias": True}]
)
def test_tensors_are_llama_quantizes(tmp_path, config, tensor_type):
    weights = random_weights(CONFIG | config)
    for matrix in (weights["model.embed_tokens.weight"], weights.get("lm_head.weight", np.ones((2, 64)))):
        matrix[0], matrix[1, :32] = 0, 0
    source, ours = (
        convert(tmp_path, config, weights=weights),
        convert(tmp_path, config, tensor_type, weights=weights),
    )
    assert_quantized_as_by_llama_cpp(ours, source, tensor_type)


@pytest.mark.parametrize("tensor_type", OUTPUT_TYPES)
def test_shards_give_the_same_bytes(tmp_path, tensor_type):
    whole, sharded = (
        convert(tmp_path / "a", (), tensor_type),
        convert(tmp_path / "b", (), tensor_type, shards=3),
    )
    assert whole.path.read_bytes() == sharded.path.read_bytes()


def test_progress_rises_to_its_total(tmp_path):
    calls = []
    convert_folder(
        write_checkpoint(tmp_path), tmp_path / "out.gguf", progress=lambda *call: calls.append(call)
    )
    starts = [tensor.offset for tensor in read_gguf(tmp_path / "out.gguf").tensors.values()]
    size = (tmp_path / "out.gguf").stat().st_size
    assert calls == [(done, size) for done in [*starts[1:], size]]


def test_an_interruption_leaves_the_old_file(tmp_path):
    def interrupt(done, total):
        raise KeyboardInterrupt

    destination = tmp_path / "out.gguf"
    convert_folder(write_checkpoint(tmp_path / "tiny"), destination, TensorType.F32)
    old = destination.read_bytes()
    with pytest.raises(KeyboardInterrupt):
        convert_folder(tmp_path / "tiny", destination, progress=interrupt)
    assert destination.read_bytes() == old
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.gguf", "tiny"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on file size")
@pytest.mark.parametrize("room", [1000, 50_000])
def test_running_out_of_room(tmp_path, room):
    import resource

    folder, limits = write_checkpoint(tmp_path / "tiny"), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(InputError, match=r"cannot write .*out\.gguf: File too large; mend"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            convert_folder(folder, tmp_path / "out.gguf")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == [folder]


def changed(**changes):
    weights = random_weights() | {f"model.{name}.weight": value for name, value in changes.items()}
    return {"weights": {name: value for name, value in weights.items() if value is not None}}


def configured(**changes):
    return {"files": {"config.json": CONFIG | changes}}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"files": {"config.json": None}}, "config.json: there is no such file"),
        ({"files": {"config.json": b"{"}}, "not a JSON object"),
        ({"files": {"config.json": b"[" * 100_000}}, "not a JSON object"),
        (configured(model_type="t5"), "the architecture 't5', only baichuan, bert, .*, qwen3_moe"),
        (configured(quantization_config={"bits": 4}), "already quantized"),
        (configured(hidden_act="gelu"), "whose 'hidden_act' is 'gelu'"),
        (configured(hidden_size=None), "'hidden_size' must be a whole number .* but is missing"),
        (configured(num_hidden_layers=10**9), "from 1 to 1024"),
        (configured(vocab_size=10**9), "from 1 to 1048576"),
        (configured(num_key_value_heads=3), "a divisor of the 4 attention heads"),
        (configured(head_dim=7), "an even number"),
        (configured(rms_norm_eps=math.nan), "a positive number, not nan"),
        (configured(rope_scaling={"type": "longrope"}), "RoPE scaling of type 'longrope' in this family"),
        (configured(rope_scaling=LLAMA3 | {"low_freq_factor": 4}), "greater than low_freq_factor"),
        (configured(partial_rotary_factor=0.5), "only part of each head"),
        (configured(intermediate_size=128), r"has shape \(96, 64\), but config.json implies \(128, 64\)"),
        (configured(num_hidden_layers=1), "tensor 'model.layers.1.* is no part of the llama model"),
        (changed(norm=None), "tensor norm.weight is missing"),
        (changed(norm=np.ones(64, np.int8)), "has type I8"),
        (changed(norm=np.full(64, np.nan, np.float32)), "not finite"),
        (changed(embed_tokens=np.full((272, 64), 1e6, np.float32)), "too large for F16; convert to BF16"),
        ({"weights": random_weights(CONFIG | {"tie_word_embeddings": True})}, "lm_head.weight is missing"),
        ({"files": {"model.safetensors": None}}, "download the model's weights as safetensors"),
        ({"files": {"model.safetensors": b"version https://git-lfs"}}, "cannot read the weights"),
        (
            {"shards": 2, "files": {"model-00002-of-00002.safetensors": None}},
            "00002.safetensors: there is no",
        ),
        ({"shards": 2, "files": {INDEX: {"weight_map": {"x": "../a.safetensors"}}}}, "in the same folder"),
    ],
)
def test_refusals(tmp_path, options, message):
    with pytest.raises(ModelError, match=message) as refusal:
        convert(tmp_path, tensor_type=TensorType.F16, **options)
    assert str(refusal.value).isprintable()
    assert [path.name for path in tmp_path.iterdir()] == ["tiny"]


def test_bad_arguments(tmp_path):
    folder = write_checkpoint(tmp_path / "tiny")
    with pytest.raises(ModelError, match="there is no such folder"):
        convert_folder(tmp_path / "absent", tmp_path / "out.gguf")
    with pytest.raises(InputError, match="choose one of F32, F16, BF16, Q8_0, Q4_0"):
        convert_folder(folder, tmp_path / "out.gguf", TensorType.Q4_K)
    with pytest.raises(InputError, match="is a folder"):
        convert_folder(folder, tmp_path)
    with pytest.raises(InputError, match="is not a GGUF model"):
        convert_folder(folder, folder / "model.safetensors")
    with pytest.raises(InputError, match="not a folder that you can write in"):
        convert_folder(folder, tmp_path / "absent" / "out.gguf")
