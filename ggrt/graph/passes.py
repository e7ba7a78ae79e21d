"""Pure functions from a graph to another."""

from collections.abc import Iterable
from dataclasses import replace

from ggrt.graph import ops
from ggrt.graph.graph import CLASSES, EMBEDDINGS, LOGITS, Graph, Node
from ggrt.graph.values import Role, Rows, Transposed, Value, Weight

SCORES = "log-probabilities of the targets"
BEST = "the best logits"

# The ops that need a row for every token: they look it up, or let other tokens see it.
_ON_EVERY_TOKEN = (ops.Embed, ops.SlotOp, ops.SumSquares)
PRODUCTS = (ops.MatMul, ops.ExpertMatMul, ops.HeadMatMul)


def select_outputs_early(graph: Graph) -> Graph:
    """Run each node on the wanted rows alone, unless a result or the cache depends on its other rows.

    So a prompt skips most of its last block, and the whole of any blocks after the last that has a cache.
    """
    writers = {node.op.slot: node.segment for node in graph.nodes if isinstance(node.op, ops.CacheWrite)}

    def takes_every_token(node: Node) -> bool:
        # Attention stays with its own block's write, which a backend may fuse with the queries' rotation.
        borrows = isinstance(node.op, ops.Attention) and writers[node.op.slot] < node.segment
        return isinstance(node.op, _ON_EVERY_TOKEN) and not borrows

    whole = {value for value in graph.results.values() if value.rows is Rows.TOKENS}
    selected: dict[Value, Value] = {}  # the wanted rows of a value
    narrowed: set[Value] = set()  # the values of which only those are made
    for node in reversed(graph.nodes):
        if isinstance(node.op, ops.SelectOutputs):
            selected[node.inputs[0]] = node.outputs[0]
        elif takes_every_token(node) or whole.intersection(node.outputs):
            whole.update(node.inputs)
        else:
            narrowed.update(value for value in node.outputs if value.rows is Rows.TOKENS)

    nodes: list[Node] = []
    ready = set(narrowed)

    def wanted_rows(value: Value, segment: int) -> Value:
        rows = selected.setdefault(value, replace(value, rows=Rows.OUTPUTS))
        if value not in ready:
            ready.add(value)
            nodes.append(Node(ops.SelectOutputs(), (value,), (rows,), segment))
        return rows

    for node in graph.nodes:
        if isinstance(node.op, ops.SelectOutputs):
            wanted_rows(node.inputs[0], node.segment)
        elif narrowed.intersection(node.outputs):
            inputs, outputs = (
                tuple(wanted_rows(value, node.segment) for value in values)
                for values in (node.inputs, node.outputs)
            )
            nodes.append(node._replace(inputs=inputs, outputs=outputs))
        else:
            nodes.append(node)
    return replace(graph, nodes=tuple(nodes))


def with_scoring(head: Graph) -> Graph:
    """Reduce each row of logits to its target's log-probability, on the device that made it."""
    scores = Value(Rows.OUTPUTS, 1)
    node = Node(ops.LogProbability(), (head.results[LOGITS],), (scores,), head.head_segment)
    return Graph((*head.nodes, node), {SCORES: scores})


def final_states(graph: Graph) -> Value:
    """Return the hidden states after the last norm. In a decoder, they are what makes the logits."""
    if EMBEDDINGS in graph.results:
        return graph.results[EMBEDDINGS]
    head = (node for node in graph.nodes if node.segment == graph.head_segment)
    return next(node.inputs[0] for node in head if isinstance(node.op, ops.MatMul))


def layer_name(layer: int) -> str:
    return f"hidden states of layer {layer}"


def with_layers(graph: Graph, layers: Iterable[int]) -> Graph:
    """Add layers' hidden states as results. Those of layer N enter block N, and the last's enter the output.

    That is how transformers counts: 0 is the embedding, and only the last has had the final norm.
    """
    # Every block starts with a node that reads the residual stream.
    entering = {node.segment - 1: node.inputs for node in reversed(graph.nodes)}
    entering[graph.head_segment - 1] = (final_states(graph),)
    return replace(graph, results={**graph.results, **{layer_name(n): entering[n][0] for n in layers}})


def making(graph: Graph, name: str) -> Graph:
    """Reduce a model to what its EMBEDDINGS, or its CLASSES, depend on."""
    result = graph.results[CLASSES] if name == CLASSES else final_states(graph)
    return Graph(graph.nodes, {name: result}).computing([name])


def with_best(graph: Graph) -> Graph:
    """Add the best of each row of logits as a result, unless the row is as small, or is beyond the op."""
    logits, best = graph.results[LOGITS], Value(Rows.OUTPUTS, ops.BEST_WIDTH)
    if not best.width < logits.width <= ops.MOST_RANKED:
        return graph
    node = Node(ops.BestLogits(), (logits,), (best,), graph.head_segment)
    return Graph((*graph.nodes, node), {**graph.results, BEST: best})


def cache_shift(graph: Graph) -> Graph:
    """Make the graph that shifts every cache slot of a model."""
    ropes = {node.outputs[0]: node.op for node in graph.nodes if isinstance(node.op, ops.Rope)}
    nodes = tuple(
        Node(ops.CacheShift(node.op.slot, ropes.get(node.inputs[0])), (), (), node.segment)
        for node in graph.nodes
        if isinstance(node.op, ops.CacheWrite)
    )
    return Graph(nodes)


def with_input_sums(graph: Graph, *, head: bool) -> Graph:
    """Sum the squares of what the blocks' matrices multiply, and the head's if asked, once for each input.

    Each sum is a result, under the name of the first weight that reads that input.
    """
    products = [
        node
        for node in graph.nodes
        if isinstance(node.op, PRODUCTS)
        and _is_calibrated(node.op.weight, head and node.segment == graph.head_segment)
    ]
    makers = {weight.name: node for node in graph.nodes for weight in node.op.weights}
    sums: dict[tuple[Value, ...], ops.SumSquares] = {}
    first_readers: dict[Node, tuple[Value, ...]] = {}
    for node in products:
        weight, inputs = node.op.weights[0], node.inputs
        if weight.name.endswith("attn_kv_b.weight"):  # llama.cpp applies it to the latent, unabsorbed
            inputs = makers[weight.name.replace("attn_kv_b", "attn_kv_a_norm")].outputs
        if inputs not in sums:
            by_heads = isinstance(node.op, ops.HeadMatMul)  # which have one row of sums for all of them
            shape = (inputs[0].width, 1) if by_heads else (weight.columns, weight.experts)
            sums[inputs], first_readers[node] = ops.SumSquares((), *shape), inputs
        if weight.name not in (names := sums[inputs].products):  # the parts of a fused tensor share one
            sums[inputs] = replace(sums[inputs], products=(*names, weight.name))

    nodes: list[Node] = []
    results = dict(graph.results)
    for node in graph.nodes:
        if inputs := first_readers.get(node, ()):
            op = sums[inputs]
            results[op.products[0]] = output = Value(Rows.ONE, op.experts * (op.columns + 1))
            nodes.append(Node(op, inputs, (output,), node.segment))
        nodes.append(node)
    return Graph(tuple(nodes), results)


def _is_calibrated(matrix: Weight, in_wanted_head: bool) -> bool:
    """Say whether an imatrix has an entry for a matrix. A transposed one shares that of its tensor."""
    stored = matrix.role is not Role.FACTOR and not isinstance(matrix, Transposed)
    return stored and (in_wanted_head or matrix.name.startswith("blk."))
