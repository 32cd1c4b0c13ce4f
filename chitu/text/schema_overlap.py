"""A grammar can't count how many options a value fits, so a `oneOf` must never fit twice."""

from itertools import combinations

from chitu.text.schema_graph import (
    TYPES,
    Graph,
    Schema,
    Way,
    enums,
    keys,
    member,
    required,
    type_of,
    types,
)

_DEPTH = 4  # of the objects in which a tag is looked for


def separation(graph: Graph, node: Schema) -> Schema | None:
    """What a value must also fit, so that it fits one option at most. None if nothing is found."""
    shared = {keyword: value for keyword, value in node.items() if keyword != "oneOf"}
    options = [graph.ways({"allOf": [shared, option]}) for option in node["oneOf"]]
    if _apart(graph, options):
        return {}
    # A union's tag is optional where it has a default.
    tags = keys(next((way for ways in options for way in ways if "object" in types(way)), []))
    for typed in ({}, {"type": "object"}):
        for tag in tags:
            demand = {"required": [tag], **typed}
            if _apart(graph, [[[*way, demand] for way in ways] for ways in options]):
                return demand
    return {} if all(_apart(graph, list(pair)) for pair in combinations(options, 2)) else None


def _apart(graph: Graph, options: list[list[Way]], depth: int = 0) -> bool:
    """Whether it is certain that no value fits two of them."""
    graph.spend(sum(4 + sum(map(len, enums(way))) for ways in options for way in ways))
    typed = [[(way, types(way)) for way in ways] for ways in options]
    for name in TYPES.values():
        fitting = ([way for way, names in option if name in names] for option in typed)
        if len(rivals := list(filter(None, fitting))) > 1 and not (
            _tagged(graph, rivals, depth) if name == "object" else _listed(rivals, name)
        ):
            return False
    return True


def _listed(rivals: list[list[Way]], name: str) -> bool:
    if name == "array" or not all(enums(way) for ways in rivals for way in ways):
        return False
    values = [
        {value for way in ways for value in min(enums(way), key=len) if type_of(value) == name}
        for ways in rivals
    ]
    return sum(map(len, values)) == len(set().union(*values))


def _tagged(graph: Graph, rivals: list[list[Way]], depth: int) -> bool:
    """Of any two, one must have the key, so one of them all may leave it out."""
    needs = [[required(way) for way in ways] for ways in rivals]
    for key in needs[0][0] | needs[1][0] if depth < _DEPTH else ():
        graph.spend(sum(map(len, needs)))
        if sum(any(key not in each for each in need) for need in needs) <= 1:
            values = [graph.ways({"anyOf": [member(way, key) for way in ways]}) for ways in rivals]
            if _apart(graph, values, depth + 1):
                return True
    return False
