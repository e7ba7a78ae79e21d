import json
import struct
import zlib
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ggrt.cpu.backend import CpuBackend
from ggrt.errors import InputError
from ggrt.formats.blocks import TensorType
from ggrt.formats.prompt_cache import MAGIC, PromptCacheFile
from ggrt.generate.prompt_cache import PromptCache
from ggrt.runtime.header import Header
from ggrt.scheduler.placement import Offload
from tests.cuda.emulated import emulated
from tests.running import open_runner
from tests.tiny.builder import TinyModel
from tests.tiny.families import TinyGemma4, TinyLatent

F32, F16, Q8_0, Q4_0 = (TensorType[name] for name in ("F32", "F16", "Q8_0", "Q4_0"))
TOKENS = np.random.default_rng(0).integers(0, 320, 200).tolist()
TINY = TinyModel()
WINDOWED = TinyModel("gemma2")
# By the shape and types of a head, which are those that the op table compiles.
CASES = {
    "8": (TINY, F16, F16),
    "20f32": (TinyModel(head_size=20), F32, F32),
    "44/26": (TinyModel(head_size=44, value_size=26), F16, F16),
    "64q8": (TinyModel(head_size=64, heads=4), Q8_0, Q8_0),
    "96q4/32q4": (TinyModel(head_size=96, value_size=32, heads=4), Q4_0, Q4_0),
    "96q5_1/64iq4": (TinyModel(head_size=96, value_size=64, heads=4), TensorType.Q5_1, TensorType.IQ4_NL),
    "latent": (TinyLatent(blocks=1), Q8_0, Q8_0),
    "shared": (
        TinyGemma4(shared_blocks=2, full_size=8, keys={"gemma4.attention.sliding_window": 200}),
        F16,
        F16,
    ),
}
VERSION_1 = Path(__file__).with_name("prompt-cache-v1.bin")  # of TINY, for TOKENS[:6]


@contextmanager
def opened(path, tiny=TINY, key_type=F16, value_type=F16, offload=None, read_only=False):
    header = Header.read(tiny.path)
    with (
        PromptCache(Path(path), header, key_type, value_type, read_only=read_only) as cache,
        open_runner(
            header, CpuBackend(1), offload, micro_batch=16, key_type=key_type, value_type=value_type
        ) as runner,
    ):
        yield cache, runner, runner.open()


def save(path, tokens, *case, **more):
    with opened(path, *case, **more) as (cache, runner, sequence):
        runner.feed(sequence, tokens)
        cache.save(sequence)


def resume(path, tokens, *case, **more):
    """How many tokens the file gave, and the logits after all of them."""
    with opened(path, *case, **more) as (cache, runner, sequence):
        cache.load(runner, sequence, tokens[:-1])
        return sequence.computed, runner.feed(sequence, tokens[len(sequence.tokens) :])


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_run_from_a_cache_has_the_bits_of_a_fresh_one(case, tmp_path):
    save(tmp_path / "cache", TOKENS[:70], *case)
    for prompt, shared in (TOKENS[:90], 70), (TOKENS[:37] + TOKENS[:9], 37), (TOKENS[1:9], 0):
        reused, logits = resume(tmp_path / "cache", prompt, *case)
        assert reused == shared
        np.testing.assert_array_equal(logits, resume(tmp_path / "none", prompt, *case)[1])


@pytest.mark.parametrize(("length", "shared"), [(170, 150), (145, 144), (60, 0)])
def test_a_window_that_has_moved_on_gives_only_what_it_still_can(length, shared, tmp_path):
    save(tmp_path / "cache", TOKENS[:150], WINDOWED)
    reused, logits = resume(tmp_path / "cache", TOKENS[:length], WINDOWED)
    assert reused == shared
    np.testing.assert_array_equal(logits, resume(tmp_path / "none", TOKENS[:length], WINDOWED)[1])


def test_a_restored_window_can_be_cut_back_past_what_the_file_had(tmp_path):
    save(tmp_path / "cache", TOKENS[:150], WINDOWED)
    with opened(tmp_path / "cache", WINDOWED) as (cache, runner, sequence):
        cache.load(runner, sequence, TOKENS[:150])
        sequence.truncate(100)
        logits = runner.feed(sequence, [5])
    np.testing.assert_array_equal(logits, resume(tmp_path / "none", [*TOKENS[:100], 5], WINDOWED)[1])


def pass_between_backends(folder):
    import ggrt_cuda

    gpu = Offload((ggrt_cuda.find_gpus()[0].backend(),), 99)
    for name in "44/26", "64q8", "96q4/32q4", "96q5_1/64iq4", "latent":
        case, first, second = CASES[name], f"{folder}/first", f"{folder}/second"
        save(first, TOKENS[:21], *case)
        with opened(first, *case, offload=gpu) as (cache, runner, sequence):
            cache.load(runner, sequence, TOKENS[:21])
            with PromptCache(Path(second), Header.read(case[0].path), *case[1:], read_only=False) as copy:
                copy.save(sequence)
            logits = runner.feed(sequence, [5])
        assert Path(first).read_bytes() == Path(second).read_bytes()
        expected = resume(first, [*TOKENS[:21], 5], *case)[1]
        other = resume(f"{folder}/none", [*TOKENS[30:51], 5], *case)[1]
        # The backends round apart, but by far less than a wrong layout would cost.
        assert np.std(logits - expected) < 0.05 * np.std(other - expected)
        Path(first).unlink(), Path(second).unlink()


@pytest.mark.slow
def test_a_cache_passes_between_the_cpu_and_a_gpu(tmp_path):
    emulated(pass_between_backends, str(tmp_path), sm=90)


def test_version_1_still_opens(tmp_path):
    reused, logits = resume(VERSION_1, TOKENS[:7], read_only=True)
    assert reused == 6
    # Another instruction set may have rounded a stored f16 the other way.
    np.testing.assert_allclose(logits, resume(tmp_path / "none", TOKENS[:7])[1], atol=2e-3)


def test_a_shifted_context_is_not_saved_as_if_it_were_a_prompt(tmp_path, caplog):
    with opened(tmp_path / "cache") as (cache, runner, sequence):
        runner.feed(sequence, TOKENS[:20])
        sequence.shift(2, 5)
        cache.save(sequence)
    assert "shifted" in caplog.text and not (tmp_path / "cache").exists()


def rewritten(change):
    """The stored file with other JSON, and a checksum that is right."""
    data = VERSION_1.read_bytes()[len(MAGIC) + 4 : -4]
    end = 4 + struct.unpack_from("<I", data)[0]
    header = json.dumps(json.loads(data[4:end]) | change).encode()
    data = MAGIC + struct.pack("<II", 1, len(header)) + header + data[end:]
    return data + struct.pack("<I", zlib.crc32(data))


@pytest.mark.parametrize(
    ("content", "case", "cause"),
    [
        (VERSION_1.read_bytes, (TinyModel(seed=1),), "for another model"),
        (VERSION_1.read_bytes, (TinyModel(keys={"llama.rope.freq_base": 500.0}),), "--rope flags"),
        (VERSION_1.read_bytes, (TINY, F32, F32), "-ctk f16 -ctv f16"),
        (lambda: b"my novel", (), "not a prompt cache"),
        (lambda: b"nsgg\x09\0\0\0", (), "llama.cpp's"),
        (lambda: MAGIC + struct.pack("<II", 4, 0), (), "newer ggrt"),
        (lambda: rewritten({"tokens": 10**15}), (), "damaged"),
        (lambda: rewritten({"lanes": [[0, 128]]}), (), "damaged"),
        (lambda: rewritten({"lanes": None}), (), "damaged"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused_and_left_alone(content, case, cause, tmp_path):
    (tmp_path / "cache").write_bytes(content())
    with pytest.raises(InputError, match=cause):
        resume(tmp_path / "cache", TOKENS[:7], *case)
    assert (tmp_path / "cache").read_bytes() == content()


@given(st.data())
def test_any_damage_is_noticed(tmp_path_factory, data):
    content, path = bytearray(VERSION_1.read_bytes()), tmp_path_factory.getbasetemp() / "damaged cache"
    place = data.draw(st.integers(0, len(content) - 1))
    if data.draw(st.booleans()):
        content[place] ^= data.draw(st.integers(1, 255))
    else:
        del content[place:]
    path.write_bytes(content)
    with pytest.raises(InputError):
        PromptCacheFile(path)
