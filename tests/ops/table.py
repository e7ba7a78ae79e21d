"""The one table that every backend and instruction set is judged by: op x type x awkward shape."""

from enum import Enum
from functools import partial

from ggrt.formats.blocks import TensorType
from ggrt.graph.ops import Pairing, Temperature
from ggrt.graph.values import Rows
from tests.cuda.dealing import EXHAUSTIVE
from tests.ops import attention, chains, low_rank, products, recurrent, rowwise, scales
from tests.ops.scenario import Case

F32, F16, BF16 = TensorType.F32, TensorType.F16, TensorType.BF16
Q4_0, Q8_0, Q4_K, Q6_K = TensorType.Q4_0, TensorType.Q8_0, TensorType.Q4_K, TensorType.Q6_K
ADJACENT, HALVES = Pairing.ADJACENT, Pairing.HALVES


def case(build, *arguments, large=False, **options):
    """The name, which seeds the case too, reads like `matmul-Q4_0-rows=37-exact`."""
    words = [build.__name__, *map(_word, arguments), _word(options)]
    return Case("-".join(filter(None, words)), partial(_call, build, arguments, options), large)


def _call(build, arguments, options, rng):
    return build(rng, *arguments, **options)


def _word(value):
    if isinstance(value, dict):
        return "-".join(key if item is True else f"{key}={_word(item)}" for key, item in value.items())
    if isinstance(value, tuple):
        return ",".join(map(_word, value))
    return value.name if isinstance(value, Enum) else str(value)


def _of_each_type(kind):
    def columns(about):
        """An odd number of blocks, which for floats is an odd number of columns."""
        return (about // kind.block_size | 1) * kind.block_size

    narrow, medium, wide = columns(6), columns(160), columns(2200)
    yield case(products.embed, kind, rows=50, columns=columns(600))
    yield case(products.embed, kind, rows=301, columns=narrow, scale=12.0)
    yield case(products.matmul, kind, rows=37, columns=columns(520), tokens=(71, 2, 5), exact=True)
    yield case(products.matmul, kind, rows=131, columns=medium, tokens=(33, 3, 7, 9), bias=F32, scale=0.3)
    yield case(products.matmul, kind, rows=1, columns=narrow, tokens=(17,), exact=True, bias=F16)
    yield case(products.matmul, kind, rows=13, columns=wide, tokens=(18, 4), exact=True)
    yield case(products.matmul, kind, rows=64, columns=512, tokens=(16, 6), exact=True, scale=-2.0)
    experts = partial(case, products.expert_matmul, kind)
    yield experts(experts=5, used=2, rows=37, columns=medium, tokens=(41, 35, 3), shared=True, exact=True)
    yield experts(experts=3, used=3, rows=19, columns=columns(520), tokens=(9, 2), shared=False)
    yield experts(
        experts=6, used=2, rows=21, columns=narrow, tokens=(70, 1, 5), shared=False, stacked=False, exact=True
    )
    yield case(chains.norm_projections, (kind, kind, kind), width=medium)
    yield case(chains.residual, kind, columns=medium)
    yield case(chains.gated_pair, (kind, kind), columns=medium)


def _low_rank_terms():
    def adapted(kind, rank, build, *arguments, **options):
        name = case(build, *arguments, options | {"rank": rank}, kind).name
        return Case(
            f"adapted-{name}", partial(_call, low_rank.adapted, (kind, rank, build, *arguments), options)
        )

    plain = {"rows": 131, "tokens": (71, 3, 9), "bias": F32, "scale": 0.3, "scaled": True}
    yield adapted(F16, 16, products.matmul, Q4_0, columns=96, exact=True, **plain)
    yield adapted(F32, 24, products.matmul, F32, columns=77, softcap=3.0, **plain)
    experts = {"experts": 5, "used": 2, "rows": 37, "columns": 64, "tokens": (41, 35, 3), "exact": True}
    yield adapted(F16, 8, products.expert_matmul, Q4_0, shared=True, bias=True, **experts)
    yield adapted(F16, 16, products.expert_matmul, Q4_0, shared=False, scaled=True, **experts)
    yield adapted(F16, 16, chains.norm_projections, (Q4_0, Q4_0, Q4_0), width=160, skipped=(1,))
    yield adapted(F16, 16, chains.residual, Q4_0, columns=160, scale=0.4)
    yield adapted(F16, 8, chains.gated_pair, (Q4_0, Q4_0), columns=160)
    yield adapted(F16, 8, chains.gated_pair, (Q4_0, Q4_0), columns=160, skipped=(0,))


def _products():
    yield from _low_rank_terms()
    for kind in TensorType:
        yield from _of_each_type(kind)
    yield from (case(scales.tiny_scales, TensorType[name]) for name in scales.TINY)
    yield case(scales.every_scale, TensorType.NVFP4)
    yield case(products.matmul, Q4_0, rows=261, columns=64, tokens=(531, 265), exact=True)
    yield case(products.matmul, F16, rows=70, columns=72, tokens=(531, 265), exact=True)
    yield case(products.matmul, F16, rows=70, columns=72, tokens=(19, 3), exact=True, scale=0.5, softcap=3.0)
    by_head = partial(case, products.head_matmul, tokens=(267, 2))
    yield by_head(Q4_0, heads=5, rows=37, columns=96)
    yield by_head(F16, heads=2, rows=261, columns=21)
    for kind, heads in ((Q8_0, 3), (F32, 1)):
        yield by_head(kind, heads=heads, rows=64, columns=13, transposed=True)
    yield case(products.embed, F32, rows=50, columns=37, by_position=True)
    yield case(products.look_up, F32, rows=3, columns=37)
    experts = partial(case, products.expert_matmul)
    yield experts(
        Q4_0, experts=5, used=2, rows=37, columns=64, tokens=(41, 3), shared=True, exact=True, bias=True
    )
    for kind in (Q4_0, TensorType.NVFP4):
        scaled = {"rows": 37, "columns": 64, "tokens": (41, 3), "exact": True, "scaled": True}
        yield case(products.matmul, kind, bias=F32, scale=0.3, **scaled)
        yield experts(kind, experts=5, used=2, shared=False, bias=True, **scaled)
    for kind in (Q4_0, F16):
        yield case(products.matmul, kind, rows=21, columns=1120, tokens=(65, 2, 3, 5, 9, 16, 17, 25, 31, 33))
    for shared in (True, False):
        shape = {"rows": 19, "columns": 64, "tokens": (120, 2, 17), "shared": shared}
        yield experts(Q4_0, experts=4, used=3, bias=True, sparse=True, **shape)
    yield experts(Q4_0, experts=24, used=20, rows=3, columns=32, tokens=(32, 25), shared=False, exact=True)
    yield experts(Q8_0, experts=1, used=1, rows=9, columns=64, tokens=(12, 1), shared=True)
    yield experts(Q4_0, experts=60, used=4, rows=17, columns=64, tokens=(40, 3), shared=True, stacked=False)
    yield experts(Q8_0, experts=1025, used=8, rows=3, columns=32, tokens=(20, 2), shared=False, exact=True)

    yield experts(Q4_0, experts=16, used=8, rows=5, columns=32, tokens=(8192,), shared=True, large=True)
    yield experts(F16, experts=8, used=8, rows=3, columns=8, tokens=(8192,), shared=False, large=True)
    yield case(products.embed, Q8_0, rows=262_144, columns=32, large=True)
    yield case(products.output_layer, Q6_K, rows=100_008, columns=256, large=True)
    yield case(products.output_layer, Q4_0, rows=125_696, columns=32, outputs=18, large=True)
    yield case(products.output_layer, Q6_K, rows=152_064, columns=256, large=True)
    yield case(products.output_layer, Q8_0, rows=262_144, columns=32, large=True)
    yield case(products.output_layer, F16, rows=262_144, columns=16, large=True)

    sums = partial(case, products.sum_squares)
    yield sums(columns=1, tokens=9)
    yield sums(columns=1031, tokens=41, rows=Rows.OUTPUTS)
    yield sums(columns=33, tokens=531)
    yield sums(columns=515, tokens=37, experts=3, used=2)
    yield sums(columns=21, tokens=150, experts=60, used=4, shared=False)


def _rowwise():
    for width in (1, 7, 33, 576, 4099):
        yield case(rowwise.norm, width=width)
        yield case(rowwise.add, width=width)
        yield case(rowwise.norm, width=width, centred=True, bias=True)
        yield case(rowwise.activate, "silu", width=width)
        yield case(rowwise.select_outputs, width=width, outputs=21)
    yield case(rowwise.norm, width=100, epsilon=0.5, weight_type=F16)
    yield case(rowwise.norm, width=100, epsilon=1e-12, weight_type=BF16)
    yield case(rowwise.norm, width=100, runs=5)
    yield case(rowwise.norm, width=771, runs=3, centred=True, bias=True)
    yield case(rowwise.norm, width=111, groups=3)
    yield case(rowwise.norm, width=120, runs=2, groups=3, bias=True)
    for width, period in ((1, 1), (291, 291), (291, 1), (291, 97)):
        yield case(rowwise.multiply, width=width, period=period)
    for heads, head_size, start, size in ((1, 600, 299, 301), (3, 21, 0, 5), (5, 40, 17, 19)):
        yield case(rowwise.slice_heads, heads=heads, head_size=head_size, start=start, size=size)
    for heads, sizes in ((1, (1, 300)), (7, (37, 6))):
        yield case(rowwise.concatenate, heads=heads, sizes=sizes)
    for name in ("relu2", "exact_gelu"):
        yield case(rowwise.activate, name, width=67, gated=False)
    for name, gated in (("gelu", True), ("gelu", False), ("sigmoid", False), ("clamped", True)):
        yield case(rowwise.activate, name, width=67, gated=gated)
    yield case(rowwise.add, width=67, scale=0.22, rows=Rows.OUTPUTS)
    yield case(rowwise.select_outputs, width=67, outputs=1)
    for used, width in ((1, 1), (2, 33), (3, 1027), (8, 64)):
        yield case(rowwise.combine, used=used, width=width)
    yield case(rowwise.combine, used=8, width=5, tokens=8192, large=True)
    for vocabulary in (1, 5, 1031):
        yield case(rowwise.log_probability, vocabulary=vocabulary)
    yield case(rowwise.log_probability, vocabulary=152_067, large=True)
    for vocabulary in (128, 5003):
        yield case(rowwise.best_logits, vocabulary=vocabulary)
    yield case(rowwise.best_logits, vocabulary=262_144, large=True)
    for pairing in Pairing:
        yield case(rowwise.rope, heads=3, head_size=64, pairing=pairing)
        yield case(rowwise.rope, heads=1, head_size=2, pairing=pairing)
        yield case(rowwise.rope, heads=5, head_size=21, pairing=pairing, rotated=10, magnitude=1.2)
        yield case(rowwise.rope, heads=3, head_size=45, pairing=pairing, rotated=18, offset=22)
        yield case(rowwise.rope, heads=2, head_size=256, pairing=pairing, divisors=True, magnitude=0.9)
    for context in (rowwise.LONG_BEYOND, rowwise.LONG_BEYOND + 1):
        yield case(
            rowwise.rope, heads=2, head_size=20, pairing=HALVES, divisors=True, long=True, context=context
        )
    for experts, used in ((1, 1), (3, 2), (5, 5), (6, 1), (60, 4), (160, 6), (384, 8), (1025, 8), (70, 40)):
        for renormalise in (True, False):
            yield case(rowwise.route, experts=experts, used=used, renormalise=renormalise)
    for renormalise in (True, False):
        route = partial(case, rowwise.route, renormalise=renormalise, scale=2.5)
        yield route(experts=37, used=5, sigmoid=True)
        yield route(experts=515, used=10, sigmoid=True, biased=True)
        yield route(experts=7, used=2, biased=True)
        yield route(experts=30, used=7, groups=5, groups_used=2)
        yield route(experts=210, used=8, sigmoid=True, biased=True, groups=35, groups_used=4)
    yield case(rowwise.route, experts=4096, used=3, renormalise=True, groups=2048, groups_used=2)
    yield case(rowwise.route, experts=16, used=8, renormalise=True, tokens=8192, large=True)


def _cache():
    for head, kv_heads, group in (
        *(("8", 3, 1), ("8f32", 2, 4), ("20f32", 2, 3), ("44/26", 1, 7)),
        *(("64", 2, 3), ("80", 2, 1), ("128", 1, 4), ("256", 1, 1)),
        *(("64q8", 2, 3), ("96q4/32q4", 2, 4), ("128q8/40", 1, 1)),
    ):
        yield case(attention.prompt, head, kv_heads=kv_heads, group=group)
        yield case(attention.long_context, head, kv_heads=kv_heads, group=group, cells=576)
    yield case(attention.prompt, "8", kv_heads=1, group=71)
    yield case(attention.decodes_and_prompts, "64", kv_heads=2, group=3)
    yield case(attention.decodes_and_prompts, "64", kv_heads=1, group=19, depth=384)
    yield case(attention.decodes_and_prompts, "64q8", kv_heads=1, group=2, window=37, sinks=True)
    yield case(attention.long_context, "64", kv_heads=1, group=4, cells=8256, large=True)
    everything = {"window": 37, "softcap": 3.0, "alibi": True, "sinks": True}
    for options in (*({name: value} for name, value in everything.items()), {"sharpness": 40}, everything):
        yield case(attention.prompt, "64", kv_heads=2, group=2, **options)
        yield case(attention.prompt, "20f32", kv_heads=1, group=3, **options)
        yield case(attention.long_context, "64", kv_heads=2, group=2, cells=1088, **options)
    for head in ("64", "20f32"):
        yield case(attention.prompt, head, kv_heads=1, group=3, temperature=Temperature(0.4, 9))
    yield case(attention.prompt, "8", kv_heads=2, group=1, window=1)
    yield case(attention.prompt, "8", kv_heads=2, group=1, softcap=50.0, sharpness=100)
    yield case(attention.long_context, "8", kv_heads=1, group=3, cells=1088, window=700)
    yield case(attention.sliding, "64", kv_heads=1, group=3, cells=64, window=29)
    yield case(attention.sliding, "96q4/32q4", kv_heads=1, group=4, cells=128, window=50, sinks=True)
    yield case(attention.prompt, "64q8", kv_heads=2, group=3, rope={"pairing": HALVES, "rotated": 48})
    yield case(attention.sliding, "8f32", kv_heads=2, group=1, cells=192, window=150, alibi=True)
    yield case(attention.sliding, "44/26", kv_heads=1, group=2, cells=128, window=64, sinks=True)

    moves = ((4, 1), (0, 70), (7, 5), (30, 28))  # the last alone has no overlap
    shift = partial(case, attention.shift, kv_heads=2, length=150, moves=moves)
    yield shift("64", rope={"pairing": ADJACENT})
    yield shift("8f32", rope={"pairing": HALVES, "divisors": True, "magnitude": 1.3})
    yield shift("44/26", rope={"pairing": HALVES, "rotated": 20})
    yield shift("20f32", rope={"pairing": ADJACENT, "rotated": 6})
    yield shift("8", rope={"pairing": HALVES, "divisors": True, "long": True}, context=4096)
    yield shift("80")
    yield shift("64q8", rope={"pairing": ADJACENT})
    yield shift("128q8/40", rope={"pairing": HALVES, "rotated": 80})
    yield shift("96q4/32q4", rope={"pairing": HALVES})
    yield shift("96q4/32q4")
    rare = "96q5_1/64iq4", "64q5/26bf16", "64iq4/96q5_1", "latent96q4_1", "44bf16/32q4_1"
    for head in rare[: None if EXHAUSTIVE else 2]:  # the first two have every kind of field between them
        rope = {"pairing": ADJACENT, "offset": 64} if head.startswith("latent") else {"pairing": HALVES}
        yield case(attention.prompt, head, kv_heads=1, group=3)
        yield shift(head, kv_heads=1, moves=moves[:2], rope=rope)
    yield case(
        attention.shift, "8", kv_heads=1, length=2048, moves=((1, 3), (0, 1000)), rope={"pairing": HALVES}
    )


def _recurrent():
    yield case(recurrent.convolve, channels=277, taps=4, bias=True)
    yield case(recurrent.convolve, channels=64, taps=4)
    yield case(recurrent.convolve, channels=37, taps=3, gated=True)
    scan = partial(case, recurrent.scan)
    yield scan("delta", heads=6, groups=2, key_size=21, value_size=13, interleaved=True)
    yield scan("delta", heads=6, groups=3, key_size=7, value_size=45)
    yield scan("delta", heads=2, groups=1, key_size=128, value_size=128, tokens=20, large=True)
    yield scan("mamba", heads=6, groups=2, key_size=21, value_size=37)
    yield scan("mamba", heads=2, groups=1, key_size=128, value_size=64, tokens=20, large=True)


def _latent_shared_and_unmasked():
    for head, group, offset in (("latent88f32", 5, 70), ("latent96q8", 9, 64), ("latent160q4", 2, 96)):
        rope = {"pairing": ADJACENT, "offset": offset}
        yield case(attention.prompt, head, kv_heads=1, group=group, rope=rope)
        yield case(attention.shift, head, kv_heads=1, length=150, moves=((4, 1), (0, 70)), rope=rope)
    rope = {"pairing": HALVES, "offset": 512}
    yield case(attention.shift, "latent576", kv_heads=1, length=70, moves=((4, 9),), rope=rope)
    yield case(attention.long_context, "latent576", kv_heads=1, group=20, cells=320, large=True)
    yield case(attention.long_context, "latent96q8", kv_heads=1, group=3, cells=2368, window=2300, sinks=True)
    yield case(attention.prompt, "latent88f32", kv_heads=1, group=101, large=True)
    yield case(attention.shared_cache, "64", kv_heads=2, group=3, rope={"pairing": HALVES})
    yield case(attention.shared_cache, "512", kv_heads=1, group=2, rope={"pairing": HALVES, "rotated": 128})
    for head, kv_heads, group in (("32", 3, 1), ("64", 1, 2), ("20f32", 2, 1)):
        yield case(attention.encoder, head, kv_heads=kv_heads, group=group)


def _chains():
    for options in ({}, {"keep": True}):
        yield case(chains.norm_projections, (Q4_K, F16, Q6_K), width=256, **options)
        yield case(chains.residual, Q4_0, columns=96, scale=0.22, bias=True, **options)
        yield case(chains.residual, F16, columns=96, scale=0.22, swapped=True, **options)
        yield case(chains.gated_pair, (Q8_0, Q8_0), columns=96, bias=True, up_first=True, **options)
        yield case(chains.gated_pair, (Q4_0, F16), columns=96, **options)
        yield case(chains.feed_forward, Q8_0, width=64, inner=96, **options)
        yield case(chains.feed_forward, F16, width=50, inner=77, **options)
        yield case(chains.mixture, Q4_0, experts=5, used=2, width=64, inner=32, **options)
        yield case(chains.mixture, F32, experts=3, used=2, width=30, inner=21, stacked=False, **options)
        yield case(chains.last_attention, Q8_0, "64", width=64, outputs=1, **options)
        yield case(chains.last_attention, F32, "20f32", width=50, outputs=37, **options)
        yield case(chains.scoring, Q8_0, width=64, vocabulary=1001, **options)
        prompt = partial(case, attention.prompt, kv_heads=2, group=2, **options)
        yield prompt("64", rope={"pairing": ADJACENT})
        yield prompt("20f32", rope={"pairing": HALVES, "rotated": 12, "divisors": True, "magnitude": 1.1})
        yield prompt("44/26", rope={"pairing": ADJACENT, "rotated": 16})
    yield case(chains.feed_forward, Q4_K, width=256, inner=256)
    for options in ({"centred": True, "bias": True}, {"runs": 4}):
        yield case(chains.norm_projections, (F16, F16, F16), width=100, **options)
    for options in ({"then": "norm"}, {"then": "gelu"}, {"then": "sigmoid"}, {"softcap": 2.0}):
        yield case(chains.residual, F16, columns=96, scale=0.22, bias=True, **options)
    yield case(chains.gated_pair, (Q8_0, Q8_0), columns=96, activation="gelu")
    yield case(chains.mixture, F32, experts=3, used=2, width=30, inner=21, activation="clamped", bias=True)
    for head, group in (("64", 3), ("128", 4), ("64q8", 3), ("20f32", 3)):
        yield case(attention.prompt, head, kv_heads=2, group=group, rope={"pairing": HALVES}, norms=True)


CASES = (*_products(), *_rowwise(), *_cache(), *_latent_shared_and_unmasked(), *_recurrent(), *_chains())
