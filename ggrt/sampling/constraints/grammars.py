"""Check a grammar or a JSON schema, so that a faulty one is refused before a model loads."""

import json
from collections.abc import Mapping
from typing import Any

from ggrt.errors import InputError
from ggrt.sampling.constraints import engine, gbnf, schema_grammar
from ggrt.sampling.constraints.schema import Schema


def check_gbnf(text: object) -> None:
    if not isinstance(text, str):
        raise InputError(f"grammar is {text!r:.60}", "give GBNF text")
    _check_length(text, "grammar")
    _compile(gbnf.to_lark(text, None).text, "grammar")


def checked_schema(schema: object) -> str:
    """Check a schema, given as text, a mapping or a Pydantic model, and return it as text."""
    if isinstance(schema, type):
        schema = _schema_of(schema)
    try:
        text = schema if isinstance(schema, str) else json.dumps(schema, default=_as_dict)
        _check_length(text, "JSON schema")
        document = json.loads(text)
    except (ValueError, TypeError) as error:
        raise InputError(f"the JSON schema is not JSON ({error!s:.100})", "correct it") from None
    except RecursionError:
        raise InputError("the JSON schema is nested too deeply", "simplify it") from None
    _compile(schema_grammar.to_lark(Schema(document)), "JSON schema")
    return text


def fits(text: str, schema: str) -> bool:
    """Tell whether a text is JSON that fits a schema which has been checked."""
    try:
        return Schema(json.loads(schema)).fault(json.loads(text)) is None
    except (ValueError, RecursionError):
        return False


def _schema_of(kind: type) -> dict[str, Any]:
    from pydantic import BaseModel, PydanticUserError

    if not issubclass(kind, BaseModel):
        raise InputError(f"the class {kind.__name__} is no schema", "give a subclass of pydantic.BaseModel")
    try:
        return kind.model_json_schema()
    except (PydanticUserError, AttributeError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"{kind.__name__} has no JSON schema ({cause:.100})", "correct it") from None


def _as_dict(value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds a {type(value).__name__}")
    return dict(value)


def _check_length(text: str, kind: str) -> None:
    if len(text) > engine.MAX_LENGTH:
        raise InputError(f"the {kind} is over the limit of {engine.MAX_LENGTH} characters", "shorten it")


def _compile(lark: str, kind: str) -> None:
    if (matcher := engine.matcher(lark)).is_error():
        cause = engine.cause(matcher.get_error())
        raise InputError(f"the {kind} cannot be used ({cause})", "correct or simplify it")
