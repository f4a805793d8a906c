"""Decomposes a graph into connected components, trees and paths. It runs on the host, when a scene is built."""

import collections
from collections.abc import Iterable, Sequence

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

Edges = Sequence[Sequence[int]]  # the two nodes of each; -1 is the ground, which joins nothing


def groups(edges: Edges, among: Iterable[int]) -> list[list[int]]:
    """Partitions the edges `among` into connected components, each in the order given."""
    among = list(among)
    nodes = DisjointSet(node for edge in among for node in edges[edge])
    for a, b in (edges[edge] for edge in among):
        if min(a, b) >= 0:
            nodes.merge(a, b)
    found = collections.defaultdict(list)
    for edge in among:
        found[nodes[max(edges[edge])]].append(edge)
    return list(found.values())


def spanning(edges: Edges, wanted: Iterable[int]) -> list[int]:
    """Picks a spanning forest greedily from the `wanted` (parent, child) edges, so earlier edges win.

    An edge is skipped if it would close a cycle, give a node a second parent, or make the ground a child.
    """
    nodes, children, kept = DisjointSet(node for edge in edges for node in edge), set(), []
    for edge in wanted:
        parent, child = edges[edge]
        if child >= 0 and child not in children and nodes.merge(parent, child):
            children.add(child)
            kept.append(edge)
    return kept


def paths(edges: Edges, among: Iterable[int]) -> list[list[tuple[int, bool]]]:
    """Partitions the edges into simple paths. Each step is (edge, whether it is entered at its first node)."""
    left = dict.fromkeys(among)
    at = collections.defaultdict(list)
    for edge in left:
        for node in edges[edge]:
            at[node].append(edge)

    def walk(node: int, seen: set[int]) -> list[tuple[int, bool]]:
        way = []
        while node >= 0:
            edge = next((e for e in at[node] if e in left and sum(edges[e]) - node not in seen), None)
            if edge is None:
                break
            del left[edge]
            way.append((edge, edges[edge][0] == node))
            node = sum(edges[edge]) - node
            seen |= {node} - {-1}
        return way

    found = []
    while left:
        del left[first := next(iter(left))]
        seen = set(edges[first]) - {-1}
        ahead, behind = walk(edges[first][1], seen), walk(edges[first][0], seen)
        found.append([*((edge, not forward) for edge, forward in reversed(behind)), (first, True), *ahead])
    return found


def padded(rows: Sequence[Sequence[int]], least: int = 1, fill: int = -1) -> np.ndarray:
    """Pads ragged lists with `fill` into one table of at least `least` columns."""
    table = np.full((len(rows), max([least, *map(len, rows)])), fill, "int32")
    for row, entries in zip(table, rows, strict=True):
        row[: len(entries)] = entries
    return table
