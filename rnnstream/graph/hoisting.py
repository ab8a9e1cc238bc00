"""Splits off the work that sees each position alone, so that overlapping windows can share it."""

from dataclasses import replace

from rnnstream.graph.frame import Graph, Port
from rnnstream.graph.node import Node, Stateful, whole
from rnnstream.graph.stateless import Product
from rnnstream.graph.temporal import Recur


def hoisted(graph: Graph) -> tuple[Graph, Graph] | None:
    """That work, with the input products of the first cells, and the rest, whose inputs are its outputs."""
    first = Graph(list(graph.sizes), graph.constants, inputs=graph.inputs)
    early, rest = {port.value for port in graph.inputs}, list[Node]()
    for node in graph.nodes:
        read = {view.value for view in node.operands} - graph.constants.keys()
        if read and read <= early and not isinstance(node, Stateful):
            first.nodes.append(node)
            early.update(node.results)
            continue
        if isinstance(node, Recur) and node.x.value in early and node.cell.kind != "sru":
            parts = node.cell.parts(False)
            if parts.w_x_rest is None:
                products = first.add(Product(x=node.x, w=parts.w_x, bias=parts.bias), node.x.rows)
                node = node.changed(x=products, takes_products=True)
                early.add(products.value)
        rest.append(node)
    needed = {view.value for node in rest for view in node.operands}
    if not first.nodes or not early.isdisjoint(port.value for port in graph.outputs) or early.isdisjoint(needed):
        return None
    handed = [Port(f"value {value}", value, (first.sizes[value],)) for value in sorted(early & needed)]
    second = replace(graph, sizes=first.sizes, nodes=rest, inputs=handed)
    # Each output is a value of its own, even where it is an input too.
    inputs = {port.value for port in graph.inputs}
    first.outputs = [
        port._replace(value=first.join(whole(port.value, port.size)).value) if port.value in inputs else port
        for port in handed
    ]
    return first, second
