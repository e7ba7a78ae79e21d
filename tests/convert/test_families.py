import json
import random
import re
from dataclasses import replace

import numpy as np
import pytest

from ggrt.converting import check_folder, convert_folder
from ggrt.converting.families import FAMILIES
from ggrt.errors import ModelError
from ggrt.formats.blocks import TensorType
from ggrt.formats.gguf_file import read_gguf
from ggrt.formats.metadata import Metadata
from ggrt.quantizing.matrices import matrices_of
from ggrt.runtime.header import Header
from tests.convert.checkpoints import damaged
from tests.convert.families import (
    CASES,
    TOKENS,
    TOLERANCE,
    draw_weights,
    log_probabilities,
    recorded,
    write_case,
)
from tests.convert.quantizing import assert_quantized_as_by_llama_cpp, floats
from tests.reference.backend import NumpyBackend

MXFP4 = "gpt_oss, MXFP4"
DOWN = "model.layers.1.mlp.experts.down_proj"


def convert(tmp_path, name, tensor_type=TensorType.F32, **changes):
    destination = tmp_path / f"{tensor_type.name}.gguf"
    convert_folder(write_case(tmp_path / "tiny", name, **changes), destination, tensor_type)
    return read_gguf(destination)


def weights_of(name):
    return draw_weights(CASES[name], recorded()[name]["shapes"])


def assert_same_file(tmp_path, name, **changes):
    usual, changed = convert(tmp_path / "usual", name), convert(tmp_path / "changed", name, **changes)
    assert usual.path.read_bytes() == changed.path.read_bytes()


def assert_answers_are_transformers(name, model):
    found = log_probabilities(model, NumpyBackend())
    errors = found[range(len(TOKENS) - 1), TOKENS[1:]] - recorded()[name]["log_probabilities"]
    assert np.sqrt(np.mean(errors**2)) <= TOLERANCE


@pytest.mark.parametrize("name", CASES)
def test_answers_are_transformers(tmp_path, name):
    assert_answers_are_transformers(name, convert(tmp_path, name).path)


def test_every_family_has_a_case():
    covered = {case.config["model_type"] for case in CASES.values()}
    covered |= {"bert", "nomic_bert"}  # in tests/embedding
    assert FAMILIES.keys() - covered == {"RefinedWeb", "RefinedWebModel"}  # Falcon's old names, tested below


@pytest.mark.parametrize("name", ["mixtral", "gpt2", "falcon 40B", "qwen2_moe", "gpt_oss"])
def test_types_are_llama_quantizes(tmp_path, name):
    ours, source = convert(tmp_path, name, TensorType.Q4_0), convert(tmp_path, name)
    flags = ["--token-embedding-type", "f16"] if name == "gpt2" else []  # where ggrt chooses otherwise
    assert_quantized_as_by_llama_cpp(ours, source, TensorType.Q4_0, *flags)


@pytest.mark.parametrize(
    ("name", "spare", "changes"),
    [
        ("deepseek_v3", "model.layers.2.eh_proj.weight", {"num_nextn_predict_layers": 1}),
        ("gemma4_text", "model.layers.3.self_attn.k_proj.weight", {}),
        ("gemma4_text", "model.audio_tower.output_proj.weight", {}),
    ],
)
def test_tensors_that_text_never_reads_are_left_out(tmp_path, name, spare, changes):
    assert_same_file(tmp_path, name, weights=weights_of(name) | {spare: np.ones(3, np.float32)}, **changes)


@pytest.mark.parametrize("wanted", [TensorType.Q8_0, TensorType.Q4_0])
def test_gpt2s_tied_embedding_is_not_quantized(tmp_path, wanted):
    tensors = convert(tmp_path, "gpt2", wanted).tensors
    assert (tensors["token_embd.weight"].type, tensors["blk.0.ffn_up.weight"].type) == (
        TensorType.F16,
        wanted,
    )


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("falcon 7B", {"model_type": "RefinedWebModel", "num_hidden_layers": None, "n_layer": 2}),
        (
            "falcon 40B",
            {
                "model_type": "RefinedWeb",
                "new_decoder_architecture": None,
                "num_kv_heads": None,
                "n_head_kv": 2,
            },
        ),
        ("falcon 7B", {"num_kv_heads": 6}),  # transformers writes this, and means 1
        ("baichuan2 13B", {"max_position_embeddings": None, "model_max_length": 512}),
        ("qwen2, YaRN", {"rope_parameters": {"rope_type": "default", "rope_theta": 10000}}),
        (
            "gemma3_text",
            {
                "rope_local_base_freq": None,
                "layer_types": [*["sliding_attention"] * 5, "full_attention", "sliding_attention"],
                "rope_parameters": {
                    "sliding_attention": {"rope_theta": 300},
                    "full_attention": {"rope_theta": 1e6},
                },
            },
        ),
        (
            "phi3, short LongRoPE",
            {"rope_scaling": CASES["phi3, short LongRoPE"].config["rope_scaling"] | {"type": "su"}},
        ),
    ],
)
def test_other_spellings_of_a_config_give_the_same_file(tmp_path, name, changes):
    assert_same_file(tmp_path, name, **changes)


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("gpt2", "^", "transformer."),
        ("qwen2", r"^model\.", ""),
        ("gemma3", r"^language_model\.model\.", "model.language_model."),
        ("granitemoe", r"input_linear\.weight", "experts.gate_up_proj"),
    ],
)
def test_other_names_of_tensors_give_the_same_file(tmp_path, name, old, new):
    weights = weights_of(name)
    renamed = {re.sub(old, new, key): values for key, values in weights.items()}
    assert renamed.keys() != weights.keys()
    assert_same_file(tmp_path, name, weights=renamed)


def test_stacked_experts_give_the_same_file(tmp_path):
    weights = weights_of("qwen3_moe")
    for block in range(2):
        experts = f"model.layers.{block}.mlp.experts"
        gate, up, down = (
            np.stack([weights.pop(f"{experts}.{expert}.{matrix}_proj.weight") for expert in range(5)])
            for matrix in ("gate", "up", "down")
        )
        weights |= {f"{experts}.gate_up_proj": np.concatenate([gate, up], 1), f"{experts}.down_proj": down}
    assert_same_file(tmp_path, "qwen3_moe", weights=weights)


@pytest.mark.parametrize("name", ["qwen3_next", "granitemoehybrid", "lfm2"])
def test_all_that_a_recurrent_layer_has_besides_its_matrices_stays_f32(tmp_path, name):
    file = convert(tmp_path, name, TensorType.F16)
    rounded = {tensor.name for tensor in file.tensors.values() if tensor.type is not TensorType.F32}
    assert rounded == {matrix.name for matrix in matrices_of(Header(file))}


def test_half_an_mtp_block_is_left_out_with_a_warning(tmp_path, caplog):
    weights = weights_of("qwen3_5") | {"mtp.fc.weight": np.ones((60, 120), np.float32)}
    assert_same_file(tmp_path, "qwen3_5", weights=weights)
    assert re.search("MTP block is left out: .* mtp.pre_fc_norm_embedding.weight is missing", caplog.text)


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe", "qwen3_next", "glm4_moe"])
def test_an_mtp_block_converts_as_the_block_that_it_copies(tmp_path, name):
    weights, glm = weights_of(name), name == "glm4_moe"
    layers = [re.match(r".*layers\.(\d+)\.", key) for key in weights if ".self_attn.q_proj" in key]
    copied, blocks = layers[-1], convert(tmp_path / "plain", name).metadata
    blocks = blocks[f"{blocks['general.architecture']}.block_count"]
    block, ends = (f"model.layers.{blocks}.",) * 2 if glm else ("mtp.layers.0.", "mtp.")
    norms = (
        ["enorm", "hnorm", "shared_head.norm"]
        if glm
        else ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"]
    )
    width = len(weights[f"{copied[0]}input_layernorm.weight"])
    mtp = {key.replace(copied[0], block): each for key, each in weights.items() if key.startswith(copied[0])}
    mtp |= {f"{ends}{norm}.weight": np.full(width, index, np.float32) for index, norm in enumerate(norms, 1)}
    mtp[f"{ends}{'eh_proj' if glm else 'fc'}.weight"] = np.eye(width, 2 * width, dtype=np.float32)
    file = convert(tmp_path, name, weights=weights | mtp)

    own = {
        key.split(".", 2)[2]: each for key, each in file.tensors.items() if key.startswith(f"blk.{blocks}.")
    }
    for index, norm in enumerate(["enorm", "hnorm", "shared_head_norm"], 1):
        assert set(floats(own.pop(f"nextn.{norm}.weight")).ravel()) == {index + (not glm)}
    for key in own.keys() - {"nextn.eh_proj.weight"}:
        np.testing.assert_array_equal(own[key].data, file.tensors[f"blk.{copied[1]}.{key}"].data)
    assert Header.read(file.path).drafting_with(None).graph.draft
    assert_answers_are_transformers(name, file.path)


def test_gemma2_leaves_out_a_copy_of_its_embedding(tmp_path):
    weights = weights_of("gemma2")
    assert_same_file(
        tmp_path, "gemma2", weights=weights | {"lm_head.weight": weights["model.embed_tokens.weight"]}
    )


def test_gemma3_needs_only_what_differs_from_transformers_defaults(tmp_path):
    text = {"model_type": "gemma3_text", "hidden_size": 60, "intermediate_size": 77, "num_hidden_layers": 7}
    with pytest.raises(ModelError, match=r"config.json implies \(262208, 60\)"):
        convert(tmp_path, "gemma3", text_config=text)
    with pytest.raises(ModelError, match=r"q_proj.* config.json implies \(2048, 60\)"):
        convert(tmp_path, "gemma3", text_config=text | {"vocab_size": 331})


def test_baichuan2_is_known_by_the_size_of_its_vocabulary(tmp_path):
    weights = weights_of("baichuan 7B")
    rows = {
        name: np.resize(weights[name], (125_696, 36))
        for name in ("lm_head.weight", "model.embed_tokens.weight")
    }
    output = convert(tmp_path, "baichuan 7B", weights=weights | rows, vocab_size=125_696).tensors[
        "output.weight"
    ]
    np.testing.assert_allclose(np.linalg.norm(floats(output), axis=1), 1, rtol=1e-6)


@pytest.mark.parametrize("tensor_type", [TensorType.F32, TensorType.Q4_0])
def test_mxfp4_is_carried_over_whatever_the_type(tmp_path, tensor_type):
    weights, file = weights_of(MXFP4), convert(tmp_path, MXFP4, tensor_type)
    codes, scales = weights[f"{DOWN}_blocks"], weights[f"{DOWN}_scales"]
    levels = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()
    values = levels[np.stack([codes & 15, codes >> 4], -1)] * 2.0 ** (scales[..., None, None] - 127.0)
    tensor = file.tensors["blk.1.ffn_down_exps.weight"]
    assert (tensor.type, file.metadata["general.file_type"]) == (TensorType.MXFP4, 38)
    np.testing.assert_array_equal(floats(tensor), values.reshape(5, 96, 64))


@pytest.mark.parametrize(
    "changes",
    [
        {"sliding_window": 7, "use_sliding_window": True, "max_window_layers": 2},
        {"sliding_window": 7, "max_window_layers": 1},
    ],
)
def test_a_window_that_no_block_has_is_left_out(tmp_path, changes):
    assert_same_file(tmp_path, "qwen2", **changes)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        (  # as Ollama has it
            "gemma3_text",
            {
                "final_logit_softcapping": 30.0,
                "rope.global.freq_base": 1e6,
                "rope.local.freq_base": 300.0,
                "rope.freq_base": None,
                "rope.freq_base_swa": None,
            },
        ),
        ("gpt_oss", {"rope.scaling.yarn_truncate": None}),
        ("phi3, short LongRoPE", {"attention.sliding_window": None}),
        ("qwen2", {"attention.sliding_window": 7}),  # copied from a config that has it switched off
    ],
)
def test_other_converters_keys_give_transformers_answers_too(tmp_path, name, keys):
    file = convert(tmp_path, name)
    prefix = file.metadata["general.architecture"]
    stated = {**file.metadata, **{f"{prefix}.{key}": value for key, value in keys.items()}}
    metadata = Metadata(name, {key: value for key, value in stated.items() if value is not None})
    assert_answers_are_transformers(name, Header(replace(file, metadata=metadata)))


YARN = CASES["qwen2, YaRN"].config["rope_scaling"]


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("baichuan 7B", {"num_hidden_layers": 16}, r"must be 32 \(Baichuan 7B, with RoPE\) or 40"),
        ("bloom", {"apply_residual_connection_post_layernorm": True}, "post_layernorm' is True"),
        ("falcon 7B", {"alibi": True}, "'alibi' is True"),
        ("falcon 7B", {"parallel_attn": False}, "'parallel_attn' is False"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "layer_idx' is True"),
        ("gpt2", {"activation_function": "relu"}, "is 'relu'"),
        ("gemma2", {"attn_logit_softcapping": None}, "without 'attn_logit_softcapping'"),
        ("gemma2", {"layer_types": ["full_attention"] * 3}, "'layer_types' is"),
        ("gemma3_text", {"sliding_window_pattern": 4}, "'sliding_window_pattern' is 4"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "bidirectional"),
        ("gemma3", {"text_config": {"model_type": "gemma3"}}, "the architecture 'gemma3'"),
        ("gpt_oss", {"swiglu_limit": 9}, "'swiglu_limit' is 9"),
        ("gpt_oss", {"quantization_config": {"quant_method": "awq"}}, "already quantized"),
        ("mistral3 around ministral3", {"quantization_config": {"quant_method": "awq"}}, "already quantized"),
        ("granite", {"residual_multiplier": 1e-30}, "a number from 1e-09 to"),
        ("mixtral", {"num_experts_per_tok": 9}, "from 1 to 8, not 9"),
        ("mixtral", {"num_local_experts": 10**6}, "from 1 to 4096"),
        ("granitemoehybrid", {"layer_types": ["mamba"] * 2}, "that has no attention"),
        ("granitemoehybrid", {"time_step_limit": [0.1, 9]}, "'time_step_limit' is"),
        ("lfm2", {"conv_bias": True}, "'conv_bias' is True"),
        ("nemotron_h", {"hybrid_override_pattern": "M*-E"}, "both dense blocks and experts"),
        ("nemotron_h", {"hybrid_override_pattern": "M*?"}, "a kind of layer that this family has"),
        ("qwen3_next", {"linear_num_key_heads": 4}, "a divisor of the 6 heads"),
        ("olmoe, tied", {"clip_qkv": 8}, "'clip_qkv' is 8"),
        ("phi3", {"rope_scaling": {"type": "longrope", "long_factor": [1]}}, "a list of 5 positive numbers"),
        ("qwen2", {"rope_scaling": {"rope_type": "llama3"}}, "'llama3' in this family, only linear, yarn"),
        ("qwen2", {"rope_scaling": YARN | {"beta_fast": -1}}, "'beta_fast' must be a positive number"),
        ("smollm3", {"no_rope_layers": [1] * 5}, "whose 'no_rope_layers' is"),
        ("deepseek_v3", {"n_group": 5}, "'n_group' must be a divisor of the 12 experts"),
        ("glm4_moe_lite", {"mlp_layer_types": ["sparse", "dense"]}, "a dense block after one with experts"),
        ("gemma4_text", {"num_kv_shared_layers": 3}, "few enough to leave a cache"),
        ("gemma4_text", {"per_layer_config": {"1": {"head_dim": 16}}}, "blocks differ in more than"),
        ("qwen2", {"rope_theta": 1}, "above 1"),
        ("qwen2_moe", {"mlp_only_layers": [0]}, r"'mlp_only_layers' is \[0\]"),
        ("qwen2_moe", {"norm_topk_prob": True}, "'norm_topk_prob' is True"),
        ("qwen3_moe", {"norm_topk_prob": None}, "'norm_topk_prob' is False"),
    ],
)
def test_variants_that_a_gguf_cannot_express_are_refused_before_any_weights(tmp_path, name, changes, message):
    with pytest.raises(ModelError, match=message):
        check_folder(write_case(tmp_path, name, weights={}, **changes))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("bloom", {"h.1.mlp.dense_4h_to_h.bias": None}, "h.1.mlp.dense_4h_to_h.bias is missing"),
        ("gpt2", {"transformer.wte.weight": np.ones(1, np.float32)}, "is stored twice"),
        ("gpt2", {"h.0.mlp.c_fc.weight": np.ones((384, 96), np.float32)}, r"implies \(96, 384\)"),
        ("qwen3_moe", {"model.layers.1.mlp.experts.4.up_proj.weight": None}, "4.up_proj.weight is missing"),
        (
            "qwen3_moe",
            {"model.layers.1.mlp.experts.5.up_proj.weight": np.ones(1, np.float32)},
            "is no part of",
        ),
        (MXFP4, {f"{DOWN}_scales": None}, "down_proj_scales is missing"),
        (MXFP4, {f"{DOWN}_scales": np.ones((5, 96, 2), np.float32)}, "has type F32; .* is U8"),
        (MXFP4, {f"{DOWN}_scales": np.ones((5, 96, 3), np.uint8)}, r"implies \(5, 96, 2\)"),
        (MXFP4, {f"{DOWN}_scales": np.full((5, 96, 2), 255, np.uint8)}, "not finite"),
    ],
)
def test_bad_tensors(tmp_path, name, changes, message):
    weights = {key: values for key, values in (weights_of(name) | changes).items() if values is not None}
    with pytest.raises(ModelError, match=message):
        convert(tmp_path, name, weights=weights)
    assert [path.name for path in tmp_path.iterdir()] == ["tiny"]


def test_the_unified_gemmas_embedder_of_images_is_left_out(tmp_path):
    name = "gemma4_unified_text"
    weights = weights_of(name) | {"model.vision_embedder.pos_embedding": np.ones(2, np.float32)}
    assert not any("vision" in tensor for tensor in convert(tmp_path, name, weights=weights).tensors)


def test_any_config_gives_a_file_that_loads_or_one_line(tmp_path):
    generator, outcomes = random.Random(0), set()
    for name, case in CASES.items():
        if case.config.get("num_hidden_layers", 0) > 7:
            continue
        folder = write_case(tmp_path / name, name)
        for _ in range(5):
            (folder / "config.json").write_text(json.dumps(damaged(case.config, generator)))
            try:
                convert_folder(folder, tmp_path / "out.gguf", TensorType.F32)
            except ModelError as error:
                assert str(error).isprintable()
                outcomes.add("refused")
            else:
                assert Header.read(tmp_path / "out.gguf").vocabulary_size == 331
                outcomes.add("converted")
    assert outcomes == {"converted", "refused"}
