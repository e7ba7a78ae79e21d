"""Check `ggrt convert` against transformers. Run it with a Python that has ggrt, torch and transformers.

    python tools/check_conversion.py [--record] [WORD ...]    the tiny checkpoints whose names have a WORD
    python tools/check_conversion.py --real FOLDER TEXT       perplexity, as with -c 512 --chunks 4

Each tiny checkpoint is converted as it is written here and as transformers saves it again, in both of its
layouts, and run by ggrt. The table has the root mean square error over all log-probabilities. It includes
llama.cpp's on the same GGUF, if `llama-results` is on the PATH or in the folder GGRT_LLAMA_CPP.
`--record` rewrites tests/convert/transformers.json.
"""

import argparse
import json
import logging
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from safetensors import safe_open
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.models.bloom.modeling_bloom import build_alibi_tensor

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from ggrt.converting import convert_folder
from ggrt.errors import GgrtError
from ggrt.formats.blocks import TensorType
from ggrt.storage import writing
from tests.convert import families
from tests.convert.checkpoints import write_checkpoint
from tests.convert.families import CASES, CONTEXT, TEXT, TOKENS, TOLERANCE, Case
from tests.running import hidden_states, open_runner

Config = dict[str, Any]
Shapes = dict[str, list[int]]
Array = NDArray[Any]

EXACT = ["-fa", "off", "-ctk", "f32", "-ctv", "f32", "-dev", "none", "-t", "1", "-c", str(CONTEXT)]
WINDOW, WINDOWS = 512, 4
REAL_TOLERANCE = 10 * TOLERANCE  # a real model's logits can be near 100, where f32 is that much coarser


# What transformers makes of a checkpoint


def native(config: Config) -> Config:
    """Return a config that transformers can run. It has no Baichuan, and runs MXFP4 only on a GPU."""
    config = {key: value for key, value in config.items() if key != "quantization_config"}
    return config | {"model_type": "llama"} if config["model_type"] == "baichuan" else config


def model_class(config: Config) -> Any:
    seeing = "vision_config" in config
    return transformers.AutoModelForImageTextToText if seeing else transformers.AutoModelForCausalLM


def stored_shapes(case: Case, folder: Path) -> Shapes:
    """Ask transformers what a checkpoint holds."""
    write_checkpoint(folder, weights={}, files={"config.json": native(case.config)})
    model = model_class(case.config).from_config(transformers.AutoConfig.from_pretrained(folder))
    (model.base_model if case.bare else model).save_pretrained(folder)
    with safe_open(folder / "model.safetensors", "pt") as file:
        shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    for name, shape in list(shapes.items()):
        if case.config["model_type"] == "baichuan" and re.search("[qkv]_proj", name):
            del shapes[name]
            shapes[re.sub("[qkv]_proj", "W_pack", name)] = [3 * shape[0], shape[1]]
        elif "quantization_config" in case.config and name.endswith("_proj"):
            experts, columns, rows = shapes.pop(name)
            shapes[f"{name}_blocks"] = [experts, rows, columns // 32, 16]
            shapes[f"{name}_scales"] = [experts, rows, columns // 32]
        elif case.bare and name.endswith("attn.c_attn.bias"):  # the original GPT-2 stored its masks
            shapes[name.replace("c_attn.", "")] = [1, 1, 8, 8]
    return shapes


def abbreviated(shapes: Shapes, kept: int = 0) -> Shapes:
    """Write the names of N blocks or experts as one, with `{N}`. The first `kept` numbers stay."""
    groups = defaultdict(list)
    for name in sorted(shapes):
        pieces = re.split(r"(?<=\.)(\d+)(?=\.)", name)
        numbers = pieces[2 * kept + 1 :: 2]
        pieces[2 * kept + 1 :: 2] = ["{}"] * len(numbers)
        groups["".join(pieces)].append((name, [int(number) for number in numbers]))
    short = {}
    for pattern, members in groups.items():
        own = {name: shapes[name] for name, _ in members}
        counts = np.max([numbers for _, numbers in members], axis=0) + 1
        if len(own) == np.prod(counts) and len(set(map(tuple, own.values()))) == 1:
            short[pattern.format(*(f"{{{count}}}" for count in counts))] = shapes[members[0][0]]
        else:  # the blocks differ
            short |= abbreviated(own, kept + 1)
    return short


def native_weights(config: Config, weights: dict[str, Array]) -> dict[str, Array]:
    plain = {}
    for name, values in weights.items():
        if "W_pack" in name:
            thirds = zip("qkv", np.split(values, 3), strict=True)
            plain |= {name.replace("W_pack", f"{letter}_proj"): third for letter, third in thirds}
        elif name.endswith("_blocks"):
            packed = torch.tensor(values), torch.tensor(weights[name.replace("_blocks", "_scales")])
            plain[name.removesuffix("_blocks")] = convert_moe_packed_tensors(*packed).float().numpy()
        elif name == "lm_head.weight" and "z_loss_weight" in config:
            plain[name] = torch.nn.functional.normalize(torch.tensor(values.astype(np.float32))).numpy()
        elif not name.endswith("_scales"):
            plain[name] = values
    return plain


def load(config: Config, weights: dict[str, Array], folder: Path) -> Any:
    write_checkpoint(folder, weights=native_weights(config, weights), files={"config.json": native(config)})
    model, report = model_class(config).from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    if report["missing_keys"] or report["mismatched_keys"]:
        sys.exit(f"transformers did not load the whole checkpoint: {report}")
    return model


def expected(model: Any, config: Config) -> Array:
    tokens, options = torch.tensor([TOKENS]), {}
    if config["model_type"] == "baichuan" and config["num_hidden_layers"] == 40:
        # The 13B: nothing rotates at position 0, and BLOOM's ALiBi goes in as the mask.
        alibi = build_alibi_tensor(torch.ones_like(tokens), config["num_attention_heads"], torch.float32)
        mask = alibi[None] + torch.full((len(TOKENS),) * 2, -torch.inf).triu(1)
        options = {"position_ids": torch.zeros_like(tokens), "attention_mask": mask}
    return model(input_ids=tokens, **options).logits[0].double().log_softmax(-1).numpy()


# What ggrt and llama.cpp make of it


def converted(folder: Path) -> Path:
    convert_folder(folder, folder / "model.gguf", TensorType.F32)
    return decoded(folder / "model.gguf")


def decoded(path: Path) -> Path:
    """Dequantize a file to F32.

    A product with MXFP4 rounds its input to int8, which would hide a small fault.
    """
    reader = gguf.GGUFReader(path)
    if all(tensor.tensor_type.name == "F32" for tensor in reader.tensors):
        return path
    writer = gguf.GGUFWriter(path.with_name("decoded.gguf"), reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, field.contents(), field.types[0])
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, gguf.dequantize(tensor.data, tensor.tensor_type))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path.with_name("decoded.gguf")


def saved_again(model: Any, folder: Path, *, original: bool) -> Path:
    write_checkpoint(folder, weights={}, files=families.files_of({"model_type": model.config.model_type}))
    model.save_pretrained(folder, save_original_format=original)
    return folder


def from_llama_cpp(program: str, path: Path) -> Array:
    output = path.with_name("results.gguf")
    done = subprocess.run([program, "-m", path, "-p", TEXT, "-o", output, *EXACT], capture_output=True)
    if done.returncode:
        sys.exit(f"llama-results failed:\n{done.stderr[-2000:].decode(errors='replace')}")
    results = {tensor.name: tensor.data for tensor in gguf.GGUFReader(output).tensors}
    logits = results["logits"].reshape(len(TOKENS), -1).astype(np.float64)
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def error(found: Array, wanted: Array) -> float:
    return float(np.sqrt(np.mean((found - wanted) ** 2)))


def check(name: str, folder: Path, llama_results: str | None) -> tuple[bool, Config]:
    """Print a row of the table. Return whether it passes, and what to record."""
    case = CASES[name]
    shapes = abbreviated(stored_shapes(case, folder / "shapes"))
    weights = families.draw_weights(case, shapes)
    model = load(case.config, weights, folder / "reference")
    truth = wanted = expected(model, case.config)
    if case.as_if:
        wanted = expected(load(case.config | case.as_if, weights, folder / "as if"), case.config)

    folders = [families.write_case(folder / "ours", name, weights=weights)]
    if native(case.config) == case.config:
        folders += [
            saved_again(model, folder / str(original), original=original) for original in (True, False)
        ]
    paths = [converted(each) for each in folders]
    try:
        ours = max(error(families.log_probabilities(path), wanted) for path in paths)
    except GgrtError as refusal:
        ours = np.nan
        print(refusal, file=sys.stderr)
    theirs = ""
    if llama_results and "gemma4" not in name:  # whose texts it always begins with BOS
        theirs = f"{error(from_llama_cpp(llama_results, paths[0]), wanted):.0e}"
    known = f"{error(wanted, truth):.0e}" if case.as_if else ""
    print(f"| {name} | {ours:.0e}{'' if ours <= TOLERANCE else ' FAILS'} | {theirs} | {known} |", flush=True)
    scores = wanted[np.arange(len(TOKENS) - 1), TOKENS[1:]]
    return ours <= TOLERANCE, {"shapes": shapes, "log_probabilities": scores.round(5).tolist()}


def check_tiny(words: list[str], *, record: bool) -> bool:
    llama_results = shutil.which("llama-results", path=os.environ.get("GGRT_LLAMA_CPP"))
    names = [name for name in CASES if not words or any(word in name for word in words)]
    if not names:
        sys.exit(f"no checkpoint has such a name; choose from {'; '.join(CASES)}")
    print("| Checkpoint | ggrt | llama.cpp | Known difference |\n|---|---|---|---|")
    results = {}
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            results[name] = check(name, Path(folder), llama_results)
    if record:
        entries = (families.recorded() if words else {}) | {
            name: entry for name, (_, entry) in results.items()
        }
        lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(entries[name])}" for name in CASES)
        with writing(families.RECORD) as file:
            file.write(
                f'{{"transformers": "{transformers.__version__}", "cases": {{\n{lines}\n}}}}\n'.encode()
            )
    return all(passed for passed, _ in results.values())


def check_real(folder: Path, text: Path) -> bool:
    """Score the second half of each window, as perplexity does. The texts must also tokenize alike."""
    content = text.read_text(encoding="utf-8")
    tokens = transformers.AutoTokenizer.from_pretrained(folder).encode(content)
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ours, theirs, half = [], [], WINDOW // 2
    with tempfile.TemporaryDirectory() as scratch:
        convert_folder(folder, Path(scratch) / "model.gguf", TensorType.F32)
        exact = {"key_type": TensorType.F32, "value_type": TensorType.F32}
        with open_runner(Path(scratch) / "model.gguf", context=WINDOW, **exact) as runner:
            sequence = runner.open()
            alike = runner.model.header.tokenizer.encode(content) == tokens
            for start in range(0, WINDOWS * WINDOW, WINDOW):
                window = tokens[start : start + WINDOW]
                sequence.truncate(0)
                hidden = hidden_states(runner, sequence, window[:-1])[half:]
                ours += runner.log_probabilities(hidden, window[half + 1 :]).tolist()
                scores = reference(torch.tensor([window])).logits[0, half:-1].double().log_softmax(-1)
                theirs += scores[range(len(scores)), window[half + 1 :]].tolist()
    apart = error(np.array(ours), np.array(theirs))
    print(f"{len(tokens)} tokens, {'the same' if alike else 'NOT the same'} in both")
    print(f"perplexity: ggrt {np.exp(-np.mean(ours)):.4f}, transformers {np.exp(-np.mean(theirs)):.4f}")
    print(f"log-probabilities are {apart:.0e} apart")
    return alike and apart <= REAL_TOLERANCE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*", metavar="WORD")
    parser.add_argument("--record", action="store_true")
    parser.add_argument("--real", nargs=2, type=Path, metavar=("FOLDER", "TEXT"))
    options = parser.parse_args()
    if options.real and (options.words or options.record):
        parser.error("--real stands alone")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.getLogger("ggrt").setLevel(logging.ERROR)
    with torch.no_grad():
        passed = (
            check_real(*options.real) if options.real else check_tiny(options.words, record=options.record)
        )
    sys.exit(not passed)


if __name__ == "__main__":
    main()
