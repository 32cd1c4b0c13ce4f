"""A tool and a schema that tests of every API share. All is bounded, so any model finishes."""

import json

QUESTION = "What is the weather in Paris?"
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 12},
        "unit": {"enum": ["celsius", "fahrenheit"]},
    },
    "required": ["city", "unit"],
    "additionalProperties": False,
}
TOOL = {"name": "get_weather", "description": "The weather in a city.", "parameters": SCHEMA}
RESULT = "It is 17 degrees in Paris."


def fits(arguments):
    city, unit = (json.loads(arguments) if isinstance(arguments, str) else arguments).values()
    return len(city) <= 12 and unit in ("celsius", "fahrenheit")
