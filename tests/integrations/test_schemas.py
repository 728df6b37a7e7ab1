from jsonschema import Draft202012Validator

from cavetrio.integrations.mcp.schemas import as_object, as_object_schema, has_other_shape

POINT = {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"]}
SCHEMAS = [
    *({"type": name} for name in ("null", "boolean", "integer", "number", "string", ["array", "null"])),
    {"enum": ["a", 2]},
    {"const": "a"},
    {"anyOf": [{"type": "string"}, POINT]},
    POINT | {"additionalProperties": False},
    {"type": "object", "additionalProperties": {"type": "number"}},
    {"type": "array", "prefixItems": [{"type": "string"}], "items": False},
    {"type": "array", "items": {}, "minItems": 1, "maxItems": 1},
    {"type": "array", "items": {"$ref": "#/$defs/Point"}, "$defs": {"Point": POINT}},
]
PLAIN = [None, True, 2, 2.0, 2.5, "a", "b", {}, {"x": 1}, {"x": None}, {"x": 1, "y": 0.5}]


def test_it_agrees_with_the_validator_that_clients_use():
    for schema in SCHEMAS:
        client = Draft202012Validator(as_object_schema(schema))
        for value in [*PLAIN, [], ["a", "a"], *([each] for each in PLAIN)]:
            assert has_other_shape(value, schema) != client.is_valid(as_object(value, schema)), (
                value,
                schema,
            )


def test_a_schema_that_is_broken_or_takes_for_ever_is_left_to_the_client():
    levels = {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(60)}
    for schema in ({"$ref": "#/$defs/0", "$defs": levels | {"60": False}}, {"$ref": 3}, {"type": 3}):
        assert not has_other_shape("a", schema)
