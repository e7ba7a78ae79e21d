"""What a model tells of itself, its chats as text and tokens, and the keywords for caches and schemas."""

from typing import Literal

import gguf
import pydantic
import pytest

import ggrt
from tests.cli.scoring import TEXT
from tests.tiny.builder import TinyModel

CHAT = [{"role": "user", "content": "a <|im_end|>"}, {"role": "assistant", "content": "b"}]
SHOWS_VARIABLES = "{{ enable_thinking }} {{ reasoning_effort }} {{ own }} {{ messages[0].content }}"


class Boat(pydantic.BaseModel):
    kind: Literal["canoe", "punt"]
    afloat: bool


class Crew(pydantic.BaseModel):
    boat: Boat


def test_metadata_and_tokens_are_the_files(model):
    fields = gguf.GGUFReader(model.path).fields
    assert model.metadata == {key: field.contents() for key, field in fields.items() if key[:5] != "GGUF."}
    assert (model.bos_token_id, model.eos_token_id) == (1, 2)
    assert b"".join(map(model.token_bytes, model.tokenize("é"))) == " é".encode()
    assert (model.token_bytes(4), model.token_bytes(4, special=True)) == (b"", b"<|im_end|>")
    for token in (-1, 320, "a"):
        with pytest.raises(ggrt.InputError):
            model.token_bytes(token)


def test_a_chat_is_laid_out_as_a_session_runs_it_or_whole(model, session):
    question = "<|im_start|>user\na <|im_end|><|im_end|>\n<|im_start|>assistant\n"
    assert model.apply_chat_template(CHAT, tokenize=False) == question + "b<|im_end|>\n"
    assert model.apply_chat_template(CHAT[:1], tokenize=False, add_generation_prompt=True) == question
    prompt = model.apply_chat_template(CHAT[:1], add_generation_prompt=True)
    list(session.chat(CHAT[:1], max_tokens=1))
    assert prompt == session.tokens == model.apply_chat_template(CHAT)[: len(prompt)]
    assert prompt.count(4) == 1  # the user's stays text
    with pytest.raises(ggrt.InputError, match="messages cannot be"):
        model.apply_chat_template("Hi")


def test_reasoning_and_variables_reach_the_template():
    tiny = TinyModel(keys={"tokenizer.chat_template": SHOWS_VARIABLES}, tokenizer="bpe")
    with ggrt.Model(tiny.path, gpu_layers=0, threads=1) as model, ggrt.Session(model) as session:
        chat = [{"role": "user", "content": "a"}]
        for keywords, text in (
            ({"reasoning": False}, "False   a"),
            ({"reasoning": "low", "chat_template_kwargs": {"own": 7}}, "True low 7 a"),
        ):
            list(session.chat(chat, max_tokens=1, **keywords))
            assert model.detokenize(session.tokens) == text
            assert model.apply_chat_template(chat, tokenize=False, **keywords) == text
        assert model.apply_chat_template(chat, tokenize=False) == "   a"
        for keywords in ({"reasoning": "off"}, {"chat_template_kwargs": "{}"}):
            with pytest.raises(ggrt.InputError, match="cannot be"):
                session.chat(chat, **keywords)


def test_reasoning_ends_at_its_budget():
    template = "{{ messages[0].content }}{{ '<think>' if add_generation_prompt }}{# </think> #}"
    with ggrt.Model(TinyModel(keys={"tokenizer.chat_template": template}).path, gpu_layers=0) as model:
        session = ggrt.Session(model)
        sampling = ggrt.Sampling(logit_bias={model.tokenize("ax")[-1]: 100})
        (stream,) = session.chat_many([CHAT[:1]], max_tokens=20, sampling=sampling, reasoning_budget=3)
        reply = stream.message()
        assert reply["reasoning_content"] == "xxx" and set(reply["content"]) == {"x"}
        with pytest.raises(ggrt.InputError, match="reasoning_budget cannot be -1"):
            session.chat(CHAT[:1], reasoning_budget=-1)


def test_a_level_of_reasoning_that_the_template_lacks_gets_a_warning(session, caplog):
    session.chat(CHAT[:1], reasoning="high")
    assert "no levels of reasoning" in caplog.text


def test_cache_types_hold_for_sessions_and_jobs(model, session, command, tmp_path):
    (tmp_path / "text").write_text(TEXT, "utf-8")
    line = command("perplexity", "-f", tmp_path / "text", "-c", 32, "-ctk", "f32", "-ctv", "f32", "--json")
    with ggrt.Model(model.path, gpu_layers=0, cache_type_k="f32", cache_type_v="F32") as exact:
        assert str(ggrt.perplexity(exact, TEXT, context=32).value) in line
        assert str(ggrt.perplexity(model, TEXT, context=32).value) not in line
        assert ggrt.Session(exact).score("one", [" of the"]) != session.score("one", [" of the"])
    with pytest.raises(ggrt.InputError, match=r"give one of .*q8_0"):
        ggrt.Model(model.path, cache_type_k="q3_k")
    with pytest.raises(ggrt.InputError, match='cache_type_v="f16"'):
        ggrt.Model(model.path, cache_type_v="q8_0")


def test_a_pydantic_model_is_a_schema_and_parses_the_reply(session):
    sampling = ggrt.Sampling(json_schema=Crew, seed=1)
    assert sampling == ggrt.Sampling(json_schema=Crew.model_json_schema(), seed=1)
    for start in (
        lambda **more: session.chat(CHAT[:1], **more),
        lambda **more: session.complete("a", **more),
    ):
        text, stream = "".join(start(sampling=sampling)), start(sampling=sampling)
        next(stream)
        assert stream.parse(Crew) == stream.parse(Crew) == Crew.model_validate_json(text)
        with pytest.raises(ggrt.InputError, match=r"no Boat \(kind: Field required\)"):
            stream.parse(Boat)
        with pytest.raises(ggrt.InputError, match="BaseModel"):
            stream.parse(dict)
        cut = start(sampling=sampling, max_tokens=3)
        with pytest.raises(ggrt.InputError, match=r"cut short.*a larger max_tokens"):
            cut.parse(Crew)
    for kind in (dict, pydantic.BaseModel):
        with pytest.raises(ggrt.InputError, match=r"no (JSON )?schema"):
            ggrt.Sampling(json_schema=kind)
