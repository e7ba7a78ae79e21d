"""What makes a checkpoint an embedding model or a reranker: sentence-transformers' files, or its name."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ggrt.arch.pooling import RERANK_TEMPLATE, Pooling
from ggrt.converting.config import Config
from ggrt.converting.model import ModelSpec, WeightSpec
from ggrt.converting.transforms import Transform
from ggrt.errors import ModelError

# sentence-transformers' name for each mode, and the flag that its older versions set for it.
_MODES = {"mean": Pooling.MEAN, "cls": Pooling.CLS, "lasttoken": Pooling.LAST}
_FLAGS = {"pooling_mode_mean_tokens": "mean", "pooling_mode_cls_token": "cls"}
_QWEN_RERANKER = re.compile("(?i)qwen3[-_ ]reranker")
# The prompt that Qwen's rerankers were trained on, from their model cards.
_QWEN_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n"
    "<Query>: {query}\n<Document>: {document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


def with_pooling(
    model: ModelSpec, folder: Path, config: Config, name: str, tokens: Sequence[str]
) -> ModelSpec:
    """Add a model's pooling. One that pools, or was saved as a base model, may have no head."""
    if model.architecture == "qwen3" and _QWEN_RERANKER.search(f"{name} {config.get('_name_or_path')}"):
        return _qwen_reranker(model, folder, tokens)
    if "pooling_type" in model.keys:
        return model
    if pooling := _read_pooling(folder):
        model = replace(model, keys={**model.keys, "pooling_type": pooling.value})
    if pooling or any(str(each).endswith("Model") for each in config.array("architectures")):
        ends = [weight._replace(optional=weight.optional or weight.name == "output") for weight in model.ends]
        model = replace(model, ends=ends)
    return model


def _read_pooling(folder: Path) -> Pooling | None:
    pooling = None
    for module in Config.read_list(folder / "modules.json"):
        match kind := module.text("type").rpartition(".")[2]:
            case "Transformer" | "Normalize":
                pass
            case "Pooling":
                if not re.fullmatch(r"\w+", module.text("path")):
                    module.refuse("path", "the name of a folder beside it")
                pooling = _mode(Config.read(folder / module.text("path") / "config.json"))
            case _:
                raise ModelError(
                    f"{module.path}: ggrt cannot convert a model with the module {kind!r:.60}",
                    "look for a GGUF of this model",
                    "remove this file to convert the model without its modules",
                )
    return pooling


def _mode(settings: Config) -> Pooling:
    flagged = [key for key in settings if key.startswith("pooling_mode_") and settings.flag(key, False)]
    match settings.get("pooling_mode") or [
        _FLAGS.get(key, key.removeprefix("pooling_mode_")) for key in flagged
    ]:
        case str(mode) | [str(mode)] if mode in _MODES:
            return _MODES[mode]
        case other:
            raise settings.unsupported(f"the pooling {other!r:.60}, only one of {', '.join(_MODES)}")


def _qwen_reranker(model: ModelSpec, folder: Path, tokens: Sequence[str]) -> ModelSpec:
    """Replace the head by its rows for "yes" and "no", or by a score that has been made of those two."""
    if not {"yes", "no"} <= set(tokens):
        raise ModelError(f"{folder}: a reranker needs tokens for yes and no", "mend the tokenizer's files")
    sizes, rows = model.sizes, [tokens.index("yes"), tokens.index("no")]
    answers = Transform(lambda head: head[rows], lambda shape: (sizes.tokens, shape[1]))
    against_zero = Transform(lambda score: np.pad(score, [(0, 1), (0, 0)]), lambda shape: (1, shape[1]))
    ways = {"score": against_zero, "lm_head": answers}
    if any(weight.name == "output" and weight.optional for weight in model.ends):
        ways["embed_tokens"] = answers
    classifier = [WeightSpec(source, "cls.output", (2, sizes.width), (way,)) for source, way in ways.items()]
    return replace(
        model,
        ends=[*(weight for weight in model.ends if weight.name != "output"), *classifier],
        keys={**model.keys, "pooling_type": Pooling.RANK.value, "classifier.output_labels": ["yes", "no"]},
        shared_keys={RERANK_TEMPLATE: _QWEN_PROMPT},
    )
