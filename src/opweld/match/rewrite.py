"""Pattern rewriting: replace the matches of patterns by other ops."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from opweld.errors import InternalError, require
from opweld.ir.graph import KINDS, IRGraph, Node, Value, next_serial, with_default_name
from opweld.match.claims import Claims
from opweld.match.patterns import OneOp, Pattern
from opweld.match.search import Match, matches_at


@dataclass(frozen=True)
class Rule:
    """`build` gets the match's named values as keywords. It may return None to leave it alone."""

    pattern: Pattern
    build: Callable[..., Value | None]

    def __post_init__(self) -> None:
        for part in self.pattern.walk():
            if isinstance(part, OneOp) and part.attributes is None:
                kinds = (k for k in KINDS.values() if issubclass(k, part.kinds) and k.attributes)
                blind = ", ".join(k.__name__ for k in kinds if not issubclass(k, part.excluded))
                require(not blind, f"a rule would ignore the attributes of {blind}; use op()")


def rule(pattern: Pattern) -> Callable[[Callable[..., Value | None]], Rule]:
    return lambda build: Rule(pattern, build)


def rewrite(graph: IRGraph, rules: Sequence[Rule]) -> IRGraph:
    """One sweep, in which no two matches overlap. Without any, the graph itself comes back."""
    return replace_matches(graph, find_matches(graph, rules))


def find_matches(graph: IRGraph, rules: Sequence[Rule]) -> list[tuple[Rule, Match]]:
    """Disjoint matches that their rules agree to replace. Earlier rules choose first."""
    found = []
    claims = Claims(graph)
    for each in rules:
        kinds = each.pattern.first_kinds
        for seed in (node for node in graph.nodes if isinstance(node.op, kinds)):
            for match in matches_at(each.pattern, seed, claims):
                last = match.nodes[-1]
                trial = each.build(**match.named) if last.outputs == (match.result,) else None
                if trial is not None and trial.type == match.result.type:
                    found.append((each, match))
                    claims.add(match.nodes)
                    break
    return found


def replace_matches(graph: IRGraph, matches: Sequence[tuple[Rule, Match]]) -> IRGraph:
    found = {match.nodes[-1]: (each, match) for each, match in matches}

    def replace(node: Node, new: Mapping[Value, Value]) -> list[Value] | None:
        if node not in found:
            return None
        each, match = found[node]
        start = next_serial()
        result = each.build(**{name: new[value] for name, value in match.named.items()})
        if result is None:
            raise InternalError(f"a rule changed its mind about {node}")
        return with_default_name([result], node.name, since=start)

    return graph.rebuilt(replace) if found else graph
