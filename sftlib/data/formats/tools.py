"""A tool's definition, a call and a result, from any dialect into OpenAI's shape. A call is written as:

OpenAI             {"id", "function": {"name", "arguments"}}, and in Responses {"call_id", "name", "arguments"}
Anthropic, Bedrock {"id" or "toolUseId", "name", "input"}
Gemini, LangChain  {"id", "name", "args"}
Cohere v1, Llama   {"name", "parameters"}

A template prints a definition whole, so whatever else one holds is kept, in its own order.
"""

import re
from collections.abc import Iterator
from typing import Any

from sftlib.data.example import BadRow
from sftlib.data.formats.fields import (
    as_list,
    as_object,
    as_text,
    if_structured,
    is_blank,
    is_empty,
    json_text,
    snake_case,
    structure,
)
from sftlib.data.formats.unread import Element, Unread
from sftlib.data.readers.rows import Fields

ARGUMENTS = ("arguments", "parameters", "args", "input", "partial_json")

_CALL_ID = ("call_id", "tool_call_id", "tool_use_id")
_TAGGED = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_SCHEMAS = ("input_schema", "parameters_json_schema", "parameter_definitions")  # other names for `parameters`
_COHERE_TYPES = {
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "list": "array",
    "dict": "object",
}


def tools(value: object, name: str) -> list[Fields]:
    """Give the definitions in a field, each in OpenAI's wrapper: `{"type": "function", "function": ...}`."""
    listed = structure(value, name)
    if isinstance(listed, dict) and "tools" in listed:  # Bedrock's toolConfig
        listed, name = listed["tools"], f"{name}.tools"
    elif isinstance(listed, dict) and _declarations_key(listed):
        listed = [listed]
    found: list[Fields] = []
    for index, tool in enumerate(as_list(listed, name)):
        found += _definitions(as_object(tool, f"{name}.{index}"), f"{name}.{index}")
    return [{"type": "function"} | definition for definition in found]


def is_tools(value: object) -> bool:
    """Tell whether a value defines functions. A column named `tools` may as well list hammers."""
    value = if_structured(value)
    if not isinstance(value, list):
        return False
    names = {snake_case(str(key)) for tool in value if isinstance(tool, dict) for key in tool}
    return not names.isdisjoint(("function", "parameters", "function_declarations", "tool_spec", *_SCHEMAS))


def _declarations_key(tool: Fields) -> str | None:
    return next((key for key in ("functionDeclarations", "function_declarations") if tool.get(key)), None)


def _definitions(tool: Fields, place: str) -> Iterator[Fields]:
    json_text(tool, place)  # only as a check: templates write tools as JSON
    if key := _declarations_key(tool):  # Gemini's
        for index, declaration in enumerate(as_list(tool[key], f"{place}.{key}")):
            yield {"function": _with_lower_types(_translated(declaration, f"{place}.{key}.{index}"))}
    elif tool.get("toolSpec") is not None:  # Bedrock's
        yield {"function": _translated(tool["toolSpec"], f"{place}.toolSpec")}
    elif tool.get("function") is not None:
        yield tool | {"function": _checked(as_object(tool["function"], f"{place}.function"), f"{place}.function")}
    elif tool.get("type") == "function" or any(snake_case(key) in _SCHEMAS for key in tool):
        yield {"function": _translated(tool, place)}
    elif "cachePoint" not in tool:
        yield {"function": _checked({key: item for key, item in tool.items() if key != "type"}, place)}


def _checked(function: Fields, place: str) -> Fields:
    _function_name(function.get("name"), f"{place}.name")
    if isinstance(function.get("parameters"), str):
        return function | {"parameters": as_object(function["parameters"], f"{place}.parameters")}
    return function


def _translated(tool: object, place: str) -> Fields:
    """Give a provider's definition OpenAI's names, in the order in which Chat Completions are written."""
    function: Fields = dict.fromkeys(("name", "description", "parameters"))
    for key, value in as_object(tool, place).items():
        name = snake_case(key)
        if value is None or name in ("type", "cache_control"):  # which are for the provider
            continue
        if name == "parameter_definitions":
            function["parameters"] = _cohere_schema(as_object(value, f"{place}.{key}"), f"{place}.{key}")
        elif name in _SCHEMAS:
            is_bedrocks = isinstance(value, dict) and value.keys() == {"json"}
            function["parameters"] = value["json"] if is_bedrocks else value
        else:
            function[key] = value
    return _checked({key: value for key, value in function.items() if value is not None}, place)


def _with_lower_types(value: Any) -> Any:
    """Gemini spells JSON Schema's types in capitals."""
    if isinstance(value, list):
        return [_with_lower_types(item) for item in value]
    if not isinstance(value, dict):
        return value
    schema = value | {key: _with_lower_types(value[key]) for key in value.keys() - {"default", "example", "enum"}}
    if isinstance(schema.get("type"), str):
        schema["type"] = schema["type"].lower()
    return schema


def _cohere_schema(definitions: Fields, place: str) -> Fields:
    """Version 1 lists the parameters with Python's types, each with its own `required`."""
    properties, required = {}, []
    for name, given in definitions.items():
        definition = dict(as_object(given, f"{place}.{name}"))
        if definition.pop("required", False):
            required.append(name)
        kind = definition.pop("type", "str")
        properties[name] = {"type": _COHERE_TYPES.get(str(kind), kind)} | definition
    return {"type": "object", "properties": properties, "required": required}


def calls(value: object, place: str, unread: Unread) -> list[Fields]:
    """Give the calls in a field that holds none, one or a list of them."""
    if is_blank(value):
        return []
    if isinstance(value, str) and value.lstrip().startswith("<tool_call>") and (tagged := _TAGGED.findall(value)):
        value = f"[{', '.join(tagged)}]"
    value = structure(value, place)
    if isinstance(value, list):
        return [call(Element(item, f"{place}.{index}", "call", unread)) for index, item in enumerate(value)]
    return [call(Element(value, place, "call", unread))]


def call(item: Element) -> Fields:
    """Give a call with its arguments as an object."""
    item.noun = "call"
    item.take("type")
    if "function" in item:
        item.lift("function")
    name = _function_name(item.take("name"), item.at("name"))
    key = item.which(*ARGUMENTS)
    given = item.take(key)
    item.take("partial_json")  # what is left of streaming them
    arguments = {} if is_blank(given) else as_object(given, item.at(key))
    json_text(arguments, item.at(key))  # only as a check: templates write arguments as JSON

    result: Fields = {}
    key = item.which(*_CALL_ID, "id")
    if not is_blank(id := item.take(key)):
        result["id"] = as_text(id, item.at(key))
    item.close(lacks_arguments=not arguments)
    return result | {"type": "function", "function": {"name": name, "arguments": arguments}}


def _function_name(name: object, place: str) -> str:
    if not isinstance(name, str) or is_blank(name):
        raise BadRow(f"the field {place} is missing; give the function's name")
    return as_text(name, place)  # refuses broken Unicode


def result(item: Element, text: str, id_names: tuple[str, ...] = _CALL_ID) -> Fields:
    """Give a tool's message, with the tool's name and the call's id where `item` has them."""
    message = {"role": "tool", "content": text}
    for field, key in (("name", "name"), ("tool_call_id", item.which(*id_names))):
        if not is_blank(value := item.take(key)):
            message[field] = as_text(value, item.at(key))
    # A chat template has no place for these marks, so the model learns of a failure from the text alone.
    if item.take("is_error"):
        item.note("is_error")
    if item.take("status") == "error":
        item.note("status")
    return message


def result_text(value: object, place: str, unread: Unread) -> str:
    """Give text as it is, content parts as their text, and any other structure as JSON."""
    if not isinstance(value, list) or not value or not all(map(_is_part, value)):
        return _data_text(value, place)
    return "".join(_part_text(Element(part, f"{place}.{index}", "part", unread)) for index, part in enumerate(value))


def _is_part(value: object) -> bool:
    """Tell whether a result's item is a content part, such as `{"type": "text", "text": "9"}`, and not data."""
    if not isinstance(value, dict):
        return False
    kind = value.get("type")
    if kind in ("image", "image_url", "input_image", "input_file"):
        return not value.keys().isdisjoint(("source", "image_url", "file_id", "file_data"))
    if kind == "document":
        return "document" in value or isinstance(value.get("source"), dict)
    return kind in ("text", "input_text", "output_text") and ("text" in value or "value" in value)


def _part_text(part: Element) -> str:
    kind = part.take("type")
    if kind == "document" and "document" in part:  # Cohere's
        part.lift("document")
        text = _data_text(part.take("data"), part.at("data"))
    elif "text" in part or "value" in part:
        text = part.words("text")
    else:
        raise not_text(part, kind)
    part.close()
    return text


def _data_text(value: object, place: str) -> str:
    return json_text(value, place) if isinstance(value, dict | list) else as_text(value, place)


def not_text(part: Element, kind: object) -> BadRow:
    return BadRow(f"the field {part.place} is a part of type {str(kind)[:40]}; only text can be trained on")


def anthropic_result(block: Element) -> Fields:
    content = block.take("content")
    return result(block, "" if is_empty(content) else result_text(content, block.at("content"), block.unread))


def bedrock_result(block: Element) -> Fields:
    """Its content is a list of `{"text": ...}` and `{"json": ...}`."""
    texts = []
    for part in block.each("content", "part"):
        key = part.which("text", "json")
        if key not in part:
            raise not_text(part, next(iter(part.fields), None))
        texts.append(_data_text(part.take(key), part.at(key)))
        part.close()
    return result(block, "".join(texts))


def gemini_result(block: Element) -> Fields:
    """Its response is always an object. A lone `output` in it is the result, and otherwise the whole of it is."""
    response = block.take("response")
    if isinstance(response, dict) and response.keys() == {"output"}:
        response = response["output"]
    return result(block, _data_text(response, block.at("response")), ("id",))


def cohere_result(block: Element) -> Fields:
    """Version 1 repeats the call beside a list of outputs."""
    outputs = block.take("outputs")
    if isinstance(outputs, list) and len(outputs) == 1:
        (outputs,) = outputs
    if "call" in block:
        block.fields["name"] = call(block.inner("call", "call"))["function"]["name"]
    return result(block, _data_text(outputs, block.at("outputs")))
