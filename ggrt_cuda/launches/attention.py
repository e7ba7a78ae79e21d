"""Attention over the cache."""

from collections.abc import Iterator
from typing import Any

from ggrt.formats.blocks import TensorType
from ggrt.graph import ops
from ggrt.graph.graph import Node
from ggrt_cuda import attention_shapes as shapes
from ggrt_cuda.compiler import Kernel
from ggrt_cuda.geometry import Geometry
from ggrt_cuda.launch import Launch, Site, describe
from ggrt_cuda.launches.cache import batch_arguments, cache_arguments, entry_types

NO_WINDOW = 2**30  # beyond every position, and below every negative distance as an unsigned number


def attention(site: Site, op: ops.Attention, node: Node) -> Iterator[Launch]:
    """Launch attend_tiles, or attend_split where that cannot run, and then merge their partial results."""
    card, batch, shape = site.card, site.bindings.batch, site.bindings.caches[op.slot].shape
    tokens, entries, common = (
        site.most_rows(node.inputs[0]),
        entry_types(site, op.slot),
        _arguments(site, op, node),
    )

    def launch(name: str, parameters: tuple[str | int, ...], geometry: Geometry, **more: Any) -> Launch:
        kernel = Kernel(f"{name}.cu", name, parameters, dynamic_shared=geometry.shared_bytes > 0)
        return Launch(kernel, geometry, common | more, describe(node))

    # Products of f16 have neither the precision of f32 nor the range of bf16.
    halves = {TensorType.F32, TensorType.BF16}.isdisjoint((shape.key_type, shape.value_type))
    if halves and (tiled := shapes.tiled_launches(card, op, tokens, site.split.decodes)):
        first, first_partial = None, 0
        for each in tiled:
            count = batch.decode_count if each.decodes else batch.token_count
            share = {"first": first, "count": count, "first_partial": first_partial}
            sizes = {
                "token_rows": each.token_rows,
                "wave": each.wave,
                "ahead": card.tuning.attention_prefetch,
            }
            yield launch("attend_tiles", (*entries, *each.tiles), each.geometry, **share, **sizes)
            first, first_partial = count, first_partial + each.partials
    else:
        teams, geometry = shapes.plain_launch(card, op, tokens)
        yield launch("attend_split", (*entries, *teams), geometry)
    yield launch("attend_merge", (), shapes.merge(card, op, tokens))


def _arguments(site: Site, op: ops.Attention, node: Node) -> dict[str, Any]:
    (queries,), (output, scratch) = node.inputs, node.outputs
    start = site.bindings.values[scratch]
    offsets = shapes.Scratch.of(site.card, op, site.most_rows(queries), site.split.decodes)
    return batch_arguments(site) | {
        "cache": cache_arguments(site, op.slot),
        "queries": site.at(queries),
        "slopes": site.at(op.slopes),
        "sinks": site.at(op.sinks),
        "output": site.at(output),
        "unmerged": start + offsets.unmerged,
        "splits": start + offsets.splits,
        "partials": start + offsets.partials,
        "heads": op.heads,
        "window": min(op.window or NO_WINDOW, NO_WINDOW),
        "causal": op.causal,
        "scale": op.scale,
        "softcap": op.softcap,
        **(op.temperature or ops.Temperature())._asdict(),
    }
