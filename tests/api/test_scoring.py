"""`Session.score` against the whole text's logits in f64, and `Model.hidden_states` against NumPy."""

import gguf
import numpy as np
import pytest

import ggrt
from ggrt.graph.passes import layer_name, with_layers
from ggrt.runtime.header import Header
from ggrt.runtime.runner import Runner
from tests.tiny.builder import TinyModel
from tests.tiny.hybrids import HybridModel
from tests.tiny.oracle import MODELS

WINDOWED = TinyModel("gemma3", tied=True, blocks=6, keys={"gemma3.attention.sliding_window": 20})


def exact(model, tokens):
    """The log-probability of each token but the first."""
    with ggrt.Session(model, context=256) as session:
        logits = session.feed(tokens, all_positions=True)[:-1].astype(np.float64)
    return logits[np.arange(len(logits)), tokens[1:]] - np.log(np.exp(logits).sum(axis=1))


@pytest.fixture
def steps(monkeypatch):
    """The number of tokens in each step."""
    sizes, step = [], Runner.step

    def counted(runner, spans, *rest):
        sizes.append(sum(span.size for span in spans))
        return step(runner, spans, *rest)

    monkeypatch.setattr(Runner, "step", counted)
    return sizes


@pytest.mark.parametrize("tiny", [TinyModel(), HybridModel(), WINDOWED], ids=lambda tiny: tiny.architecture)
def test_scores_are_exact_and_the_context_runs_once_however_much_room_there_is(tiny, steps):
    rng = np.random.default_rng(0)
    context, *endings = (rng.integers(5, 300, size).tolist() for size in (70, 1, 9, 58, 2, 9))
    with ggrt.Model(tiny.path, gpu_layers=0, threads=1) as model:
        expected = [exact(model, context + ending)[len(context) - 1 :] for ending in endings]
        found = []
        for parallel, count in ((8, 2), (2, 4), (1, 6)):
            with ggrt.Session(model, context=128, parallel=parallel) as session:
                steps.clear()
                found.append(session.score(context, endings))
                assert (len(steps), sum(steps)) == (count, 69 + 79)
                assert session.tokens == context
                assert session.score(context, endings[1:2]) == found[-1][1:2] and steps[count:] == [9]
    assert found[0] == found[1] == found[2]
    for score, ending, logprobs in zip(found[0], endings, expected, strict=True):
        assert score.tokens == ending and score.logprobs == pytest.approx(logprobs, abs=2e-6)
        assert score.logprob == pytest.approx(logprobs.sum(), abs=1e-5)


def test_there_may_be_more_continuations_than_sequences(model):
    with ggrt.Session(model, parallel=64) as session:
        scores = session.score([1, 9], [[token] for token in range(model.vocabulary_size)])
    assert np.exp([score.logprob for score in scores]).sum() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize(
    ("context", "endings", "scored"),
    [
        ("one of", [" the", " and"], [" the", " and"]),
        ("one of ", ["the", "1"], [" the", " 1"]),
        ("one of ", ["1"], [" 1"]),
        ("one of th", ["e", "y"], [" the", " thy"]),
        ("one\n", ["the", ""], ["the", ""]),
        ("", ["in"], [" in"]),  # with SentencePiece's space
    ],
)
def test_texts_are_tokenized_as_one_and_all_scored_from_one_place(model, session, context, endings, scored):
    scores = session.score(context, endings)
    assert [model.detokenize(score.tokens) for score in scores] == scored
    for score, ending in zip(scores, endings, strict=True):
        whole = model.tokenize(context + ending)
        first = len(whole) - len(score.tokens)
        assert whole[first:] == score.tokens
        assert score.logprob == pytest.approx(exact(model, whole)[first - 1 :].sum(), abs=1e-5)


def test_given_tokens_are_kept_and_a_text_after_them_gains_no_space(model, session):
    prompt = model.apply_chat_template([{"role": "user", "content": "Hi"}], add_generation_prompt=True)
    for context in (prompt, model.tokenize("one of th")):
        text, tokens = session.score(context, ["end", [4]])
        assert (model.detokenize(text.tokens), tokens.tokens, session.tokens) == ("end", [4], context)


def test_a_model_that_adds_no_bos_gets_one_only_to_predict_a_first_token():
    with ggrt.Model(TinyModel(tokenizer="bpe").path, gpu_layers=0, threads=1) as model:
        session, tokens = ggrt.Session(model), model.tokenize("on the")
        assert session.score("", ["on the"]) == session.score([model.bos_token_id], [tokens])
        assert session.score("on", [" the"]) == session.score(tokens[:1], [tokens[1:]])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("a", "b"), "continuations cannot be 'b'; give a list"),
        (("a", ["b", 5]), r"continuations\[1\] cannot be 5"),
        ((None, ["b"]), "context cannot be None"),
        (("a", [[320]]), "no token 320"),
        (([9] * 250, [[9], [9] * 7]), r"continuations\[1\] .* 257 tokens.*a larger context"),
    ],
)
def test_a_refusal_leaves_the_session_as_it_was(session, arguments, message):
    session.feed([1, 9])
    with pytest.raises(ggrt.InputError, match=message):
        session.score(*arguments)
    assert session.score("a", []) == [] and session.tokens == [1, 9]


def test_continuations_run_together_after_many_prompts_have(model, steps):
    with ggrt.Session(model, parallel=64) as session:
        for stream in session.complete_many([[token] for token in range(64)], max_tokens=1):
            list(stream)
        session.score("one", [" a"] * 6)
    assert steps[-1] == 6


def test_a_broken_model_is_refused(tmp_path):
    broken = TinyModel(tensors={"output_norm.weight": np.full(64, np.nan, np.float32)})
    model = ggrt.Model(broken.write(tmp_path / "nan.gguf"), gpu_layers=0, threads=1)
    with model, pytest.raises(ggrt.ModelError, match="not finite"):
        ggrt.Session(model).score("a", ["b"])


def test_layers_are_numbered_as_in_transformers(model, session, tmp_path):
    weights = {tensor.name: tensor.data for tensor in gguf.GGUFReader(model.path).tensors}
    tokens = model.tokenize("one of the rowers")
    states = model.hidden_states("one of the rowers")
    assert states.shape == (3, len(tokens), 64)
    assert np.array_equal(states[0], weights["token_embd.weight"][tokens])
    logits = session.feed(tokens, all_positions=True)
    assert states[2] @ weights["output.weight"].T == pytest.approx(logits, abs=1e-4)
    assert np.array_equal(model.hidden_states(tokens, [-1, 1]), states[[2, 1]])

    # The same model cut after its first block has that block's output, normalised, as its last layer.
    kept = {name: np.array(data) for name, data in weights.items() if not name.startswith("blk.1.")}
    with ggrt.Model(TinyModel(blocks=1, tensors=kept).write(tmp_path / "cut.gguf"), gpu_layers=0) as cut:
        scale = weights["output_norm.weight"] / np.sqrt(np.square(states[1]).mean(1, keepdims=True) + 1e-5)
        assert cut.hidden_states(tokens, [1])[0] == pytest.approx(states[1] * scale, abs=1e-5)

    for layers in ([3], [-4], [], 1, ["1"]):
        with pytest.raises(ggrt.InputError, match=r"layers? cannot be"):
            model.hidden_states(tokens, layers)
    with pytest.raises(ggrt.ContextFullError):
        model.hidden_states([9] * 257)


def test_every_architecture_has_its_residual_stream_as_its_layers():
    for tiny in {tiny.architecture: tiny for tiny in MODELS.values()}.values():
        graph = Header.read(tiny.path).graph
        layers = range(graph.head_segment - 1)
        results = with_layers(graph, layers).results
        for layer in layers:
            value = results[layer_name(layer)]
            readers = [node for node in graph.nodes if value in node.inputs and node.segment == layer + 1]
            (maker,) = (node for node in graph.nodes if value in node.outputs)
            assert (maker.segment, value.width) == (layer, tiny.width), tiny.architecture
            assert len(readers) > 1 or type(readers[0].op).__name__ == "SelectOutputs"  # it skips the branch
