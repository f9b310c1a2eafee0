"""The graph of scalar operations on one row, with equal ones merged and constants folded."""

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

BOOL = np.dtype(bool)
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
REDUCTIONS = ("reduce_sum", "reduce_max", "reduce_or")

_FOLDS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in (*COMPARISONS, "add", "sub", "mul", "neg", "xor")},
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "abs": abs,
    "shift_left": operator.lshift,
}


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One operation. Its `number` is above those of its arguments.

    Attributes:
        value: A constant's value, or an input's place among the arguments.
        per_class: Whether it differs from class to class. If not, it is one number a row.
        depth: How many reductions it waits for, one after another.
    """

    op: str
    args: tuple["Node", ...]
    dtype: np.dtype
    value: Any
    per_class: bool
    depth: int
    number: int

    def equals(self, value: float) -> bool:
        """Whether this is that constant."""
        return self.op == "constant" and bool(self.value == value)


def ancestors(roots: Iterable[Node], follow: Callable[[Node], bool]) -> list[Node]:
    """`roots` and what they depend on, arguments first, through the nodes that `follow` takes."""
    found: set[Node] = set()
    waiting = list(roots)
    while waiting:
        node = waiting.pop()
        if node not in found and follow(node):
            found.add(node)
            waiting.extend(node.args)
    return sorted(found, key=lambda node: node.number)


# A select's condition, and the value of it for which a node is needed.
Guard = tuple[Node, bool]


def guards_of(nodes: Sequence[Node], roots: Iterable[Node]) -> dict[Node, frozenset[Guard]]:
    """For each of `nodes`, the conditions that hold wherever `roots` read it."""
    guards: dict[Node, frozenset[Guard]] = dict.fromkeys(roots, frozenset())
    for node in reversed(nodes):
        for place, arg in enumerate(node.args):
            needs = frozenset() if node.op in REDUCTIONS else guards[node]
            if node.op == "select" and place:
                needs |= {(node.args[0], place == 1)}
            guards[arg] = guards.get(arg, needs) & needs
    return guards


class Graph:
    """Makes nodes. With `fma`, a product that is added to something is not rounded first.

    That choice is made here and not by LLVM, so that a node has one value wherever it is
    computed, and equal inputs on the two sides of a measure give equal results.
    """

    def __init__(self, fma: bool) -> None:
        self.fma = fma
        self._nodes: dict[tuple[Any, ...], Node] = {}

    def _node(
        self,
        op: str,
        args: tuple[Node, ...],
        dtype: np.dtype,
        value: Any = None,
        per_class: bool = False,
    ) -> Node:
        key = op, args, dtype, value.tobytes() if op == "constant" else value
        if key not in self._nodes:
            reduces = op in REDUCTIONS
            per_class = not reduces and (per_class or any(x.per_class for x in args))
            depth = max((x.depth for x in args), default=0) + reduces
            self._nodes[key] = Node(op, args, dtype, value, per_class, depth, len(self._nodes))
        return self._nodes[key]

    def constant(self, value: Any, dtype: np.dtype) -> Node:
        """A number."""
        with np.errstate(all="ignore"):
            return self._node("constant", (), dtype, np.asarray(value).astype(dtype)[()])

    def input(self, place: int, dtype: np.dtype, per_class: bool) -> Node:
        """An argument of the kernel."""
        return self._node("input", (), dtype, place, per_class)

    def iota(self) -> Node:
        """Each class's number."""
        return self._node("iota", (), np.dtype(np.int32), per_class=True)

    def apply(self, op: str, *args: Node, dtype: np.dtype | None = None) -> Node:
        """`op(*args)`, or something simpler that equals it."""
        if dtype is None:
            dtype = BOOL if op in COMPARISONS else args[-1].dtype
        if op in ("convert", "bitcast") and args[0].dtype == dtype:
            return args[0]
        if all(x.op == "constant" for x in args):
            value = args[0].value
            if op == "bitcast" and dtype.itemsize == args[0].dtype.itemsize:
                return self.constant(value.view(dtype), dtype)
            # From a float to an integer, XLA and LLVM saturate, and NumPy does not.
            if op == "convert" and not (args[0].dtype.kind == "f" and dtype.kind in "iu"):
                return self.constant(value, dtype)
            if op in _FOLDS:
                with np.errstate(all="ignore"):
                    return self.constant(_FOLDS[op](*(x.value for x in args)), dtype)
        if op in REDUCTIONS:
            return self._node(op, args, dtype)
        if op in ("add", "mul", "and", "or"):
            args = tuple(sorted(args, key=lambda x: (x.op == "constant", x.number)))
        return self._simplified(op, args, dtype) or self._node(op, args, dtype)

    def without_idle_selects(self, results: Sequence[Node]) -> list[Node]:
        """`results`, less each select that is only read where its condition is known.

        Formulas have many: they keep NaN out of the derivative of a branch that is not taken.
        """
        nodes = ancestors(results, lambda _: True)
        guards = guards_of(nodes, results)
        new = dict(zip(nodes, nodes, strict=True))
        for node in (node for node in nodes if node.args):
            args = [new[x] for x in node.args]
            known = dict(guards[node]).get(node.args[0]) if node.op == "select" else None
            if known is not None and node.per_class == node.args[2 - known].per_class:
                new[node] = args[2 - known]
            else:
                new[node] = self.apply(node.op, *args, dtype=node.dtype)
        return [new[x] for x in results]

    def _simplified(self, op: str, args: tuple[Node, ...], dtype: np.dtype) -> Node | None:
        first = args[0]
        last = args[-1]
        match op:
            case "select":
                return self._simplified_select(*args)
            case "add" | "sub" | "or" if last.equals(0):
                return first
            case "mul" | "div" if last.equals(1):
                return first
            case "and" | "or" if dtype == BOOL and last.op == "constant":
                return first if last.equals(op == "and") else last
            case "and" | "or" if first is last:
                return first
            case "not" | "neg" if first.op == op:
                return first.args[0]
            case "bitcast" if first.op == op:
                return self.apply(op, first.args[0], dtype=dtype)
            case "rounded" if first.op != "mul":
                return first
            case "ne" if first.op == "iota" and last.op == "constant" and last.value < 0:
                return self.constant(True, BOOL)
            case "add" | "sub" if self.fma and dtype.kind == "f" and first is not last:
                return self._fused(op == "sub", first, last)
        return None

    def _simplified_select(self, condition: Node, yes: Node, no: Node) -> Node | None:
        if condition.op == "constant" or yes is no:
            return no if condition.equals(False) else yes
        if condition.op == "not":
            return self.apply("select", condition.args[0], no, yes)
        if yes.op == "select" and yes.args[0] is condition:
            return self.apply("select", condition, yes.args[1], no)
        if no.op == "select" and no.args[0] is condition:
            return self.apply("select", condition, yes, no.args[2])
        return None

    def _fused(self, subtract: bool, a: Node, b: Node) -> Node | None:
        def signed(x: Node) -> Node:
            return self.apply("neg", x) if subtract else x

        if b.op == "mul" and b.per_class >= a.per_class:
            return self.apply("fma", b.args[0], signed(b.args[1]), a)
        if a.op == "mul" and a.per_class >= b.per_class:
            return self.apply("fma", *a.args, signed(b))
        return None
