"""Values for a JSON schema: mostly valid, often at an edge, sometimes of another type."""

NUMBERS = [0, 1, -1, 2, 20, 299, 300, 2**31, 2**63, -(2**63), 0.5, 1e-300, 1e308, 10**30]
TEXTS = [
    "",
    "a",
    "tiny",
    "5",
    "\x00",
    "é😀",
    "{{ 1 }}",
    "(",
    "<think>",
    '{"type": "null"}',
    "x" * 999,
]
ANYTHING = [None, True, [], {}, [[]], {"type": "string"}, {"type": []}, {"5": 1}, *NUMBERS, *TEXTS]


def value_for(schema, root, rng):
    if rng.random() < 0.08:
        return rng.choice(ANYTHING)
    if "$ref" in schema:
        return value_for(root["$defs"][schema["$ref"].rpartition("/")[2]], root, rng)
    if "anyOf" in schema:
        return value_for(rng.choice(schema["anyOf"]), root, rng)
    if "enum" in schema or "const" in schema:
        return rng.choice(schema.get("enum") or [schema["const"]])
    match schema.get("type"):
        case "integer" | "number":
            edges = [schema[edge] for edge in ("minimum", "maximum") if edge in schema]
            return rng.choice(edges * 6 + NUMBERS)
        case "string":
            return rng.choice(TEXTS)
        case "boolean":
            return rng.random() < 0.7
        case "array":
            return [value_for(schema["items"], root, rng) for _ in range(rng.randrange(3))]
        case "object" if "properties" in schema:
            return {
                name: value_for(field, root, rng)
                for name, field in schema["properties"].items()
                if name in schema.get("required", ()) or rng.random() < 0.4
            }
        case "object":
            return {rng.choice([*TEXTS, "type", "enum", "tools"]): rng.choice(ANYTHING)}
    return None
