"""Families of checkpoints: each reads a config.json, and says how its tensors are spelled in a GGUF."""

from collections.abc import Callable

from ggrt.converting.config import Config
from ggrt.converting.families import (
    baichuan,
    bert,
    bloom,
    deepseek,
    falcon,
    gemma,
    gemma4,
    gpt2,
    gpt_oss,
    granite,
    lfm2,
    llama,
    nemotron_h,
    olmoe,
    phi3,
    qwen,
    qwen35,
)
from ggrt.converting.fp8 import is_fp8
from ggrt.converting.model import ModelSpec

# By the `model_type` in config.json.
FAMILIES: dict[str, Callable[[Config], ModelSpec]] = {
    "baichuan": baichuan.baichuan,
    "bert": bert.bert,
    "bloom": bloom.bloom,
    "deepseek_v2": deepseek.deepseek_v2,
    "deepseek_v3": deepseek.deepseek_v3,
    "falcon": falcon.falcon,
    "gemma2": gemma.gemma2,
    "gemma3_text": gemma.gemma3,
    "gemma4_text": gemma4.gemma4,
    "gemma4_unified_text": gemma4.gemma4_unified,
    "glm4_moe": deepseek.glm4_moe,
    "glm4_moe_lite": deepseek.glm4_moe_lite,
    "gpt2": gpt2.gpt2,
    "gpt_oss": gpt_oss.gpt_oss,
    "granite": granite.granite,
    "granitemoe": granite.granite_moe,
    "granitemoehybrid": granite.granite_hybrid,
    "granitemoeshared": granite.granite_moe,
    "lfm2": lfm2.lfm2,
    "lfm2_moe": lfm2.lfm2_moe,
    "llama": llama.llama,
    "ministral3": llama.ministral3,
    "mistral": llama.mistral,
    "mixtral": llama.mixtral,
    "nemotron_h": nemotron_h.nemotron_h,
    "nomic_bert": bert.nomic_bert,
    "olmoe": olmoe.olmoe,
    "phi3": phi3.phi3,
    "qwen2": qwen.qwen2,
    "qwen2_moe": qwen.qwen2_moe,
    "qwen3": qwen.qwen3,
    "qwen3_5_moe_text": qwen35.qwen35_moe,
    "qwen3_5_text": qwen35.qwen35,
    "qwen3_moe": qwen.qwen3_moe,
    "qwen3_next": qwen35.qwen3_next,
    "RefinedWeb": falcon.falcon,
    "RefinedWebModel": falcon.falcon,
    "smollm3": llama.smollm3,
}
# Models that also see, each with the usual type of its text model.
_MULTIMODAL = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}


def text_config(config: Config) -> Config:
    """Return the language model's part of a config, which may describe a multimodal model."""
    usual = _MULTIMODAL.get(config.text("model_type"))
    if usual is None:
        return config
    text = config.section("text_config").over(config.values() | {"model_type": usual})
    return text.under({"tie_word_embeddings": config.flag("tie_word_embeddings", True)})


def read_model(config: Config) -> ModelSpec:
    model_type = config.text("model_type")
    if model_type not in FAMILIES:
        known = ", ".join(sorted([*FAMILIES, *_MULTIMODAL], key=str.lower))
        raise config.unsupported(f"the architecture {model_type!r:.60}, only {known}")
    method = config.section("quantization_config").get("quant_method")
    if (
        "quantization_config" in config
        and (model_type, method) != ("gpt_oss", "mxfp4")
        and not is_fp8(config)
    ):
        raise config.unsupported("weights that are already quantized, other than to FP8")
    return FAMILIES[model_type](config)
