"""A conversion keeps where a checkpoint's replies end, and how they are to be sampled."""

import re

import pytest

from ggrt.converting import convert_folder
from ggrt.converting.generation import read_sampling
from ggrt.formats.gguf_file import read_gguf
from ggrt.tokenizer import load_tokenizer
from tests.cli.process import oracle
from tests.convert.checkpoints import write_checkpoint

FILE = "generation_config.json"


def converted(tmp_path, generation, config=()):
    convert_folder(
        write_checkpoint(tmp_path / "tiny", config, files={FILE: generation}), tmp_path / "out.gguf"
    )
    return read_gguf(tmp_path / "out.gguf").metadata


@pytest.mark.parametrize(
    ("generation", "config", "endings"),
    [
        (None, {"eos_token_id": [257, 258]}, {257, 258}),
        ({"eos_token_id": [254, 255, 256, 10**6]}, {"eos_token_id": 257}, {254, 255, 256, 257}),
        (b"{not JSON", {"eos_token_id": 257}, {257}),
    ],
)
def test_every_listed_token_ends_a_text(tmp_path, generation, config, endings):
    tokenizer = load_tokenizer(converted(tmp_path, generation, config))
    assert tokenizer.end_of_generation == {259, *endings}


def test_llama_cpp_ends_at_them_too(tmp_path):
    converted(tmp_path, {"eos_token_id": [257, 258]})
    _, log = oracle("llama-tokenize", "-m", tmp_path / "out.gguf", "-p", "a")
    assert set(map(int, re.findall(r"EOG token\s+= (\d+)", log))) == {257, 258, 259}


def test_suppressed_tokens_are_kept(tmp_path):
    assert load_tokenizer(converted(tmp_path, {"suppress_tokens": [5, 7, 10**6]})).suppressed == {5, 7}


def test_sampling_settings_get_llama_cpps_keys(tmp_path, caplog):
    settings = {"temperature": 1, "top_k": 20, "top_p": 0.5, "repetition_penalty": 1.25, "min_p": "low"}
    write_checkpoint(tmp_path, files={FILE: settings})
    found = {key.removeprefix("general.sampling."): value for key, value in read_sampling(tmp_path).items()}
    assert found == {"temp": 1.0, "top_k": 20, "top_p": 0.5, "penalty_repeat": 1.25}
    assert "ignoring min_p" in caplog.text
