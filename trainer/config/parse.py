"""Turn written values into the types that a dataclass declares."""

import dataclasses
import difflib
import enum
import math
import numbers
import reprlib
import types
import typing
from collections.abc import Mapping, Sequence
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Any, Literal, TypeVar

from trainer.config.advice import explain_non_section, explain_unknown
from trainer.config.keys import keys_of, options_of
from trainer.config.layer import join
from trainer.config.scalars import Unquoted
from trainer.config.schema import Recipe
from trainer.errors import UserError

Section = TypeVar("Section")

_TRUTHS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_SEQUENCES = (list, tuple, Sequence)
_MAPPINGS = (dict, Mapping)


def parse_section(cls: type[Section], mapping: Mapping[str, Any] | None, key: str, recipe: Recipe) -> Section:
    """Build the dataclass `cls` from what the recipe holds at `key`."""
    mapping = {} if mapping is None else mapping
    if not isinstance(mapping, Mapping):
        raise recipe.error(key, explain_non_section(cls, key, mapping))
    keys = keys_of(cls, key)
    for name in mapping:
        if name not in keys:
            raise recipe.error(join(key, name), explain_unknown(cls, key, str(name)))
    arguments = {}
    for name, (inner, kind, field) in keys.items():
        if name in mapping:
            arguments[name] = _convert(mapping[name], kind, inner, recipe)
            _check_bounds(arguments[name], field.metadata, inner, recipe)
        elif field.default is field.default_factory is dataclasses.MISSING:
            raise recipe.error(inner, f"is required. {field.metadata.get('doc', 'Add it to the recipe.')}")
    try:
        return cls(**arguments)
    except ValueError as error:
        raise recipe.error(key, f"is refused by {cls.__name__}: {error}") from error


def _convert(value: Any, kind: Any, key: str, recipe: Recipe) -> Any:
    origin = typing.get_origin(kind) or kind
    if kind in (Any, object):
        return _free_form(value, key, recipe)
    if len(options_of(kind)) > 1:
        return _union(value, options_of(kind), key, recipe)
    if dataclasses.is_dataclass(kind):
        return parse_section(typing.cast(type, kind), value, key, recipe)
    if origin in _MAPPINGS:
        return _mapping(value, kind, key, recipe)
    if origin in _SEQUENCES:
        return _sequence(value, kind, key, recipe)
    if value is None:
        raise recipe.error(key, "has no value. Give it one, or remove it.")
    try:
        return _scalar(value, kind)
    except ValueError as error:
        raise recipe.error(key, f"is {reprlib.repr(value)}, but must be {error}") from None


def _union(value: Any, options: tuple[Any, ...], key: str, recipe: Recipe) -> Any:
    meant = value.value if isinstance(value, Unquoted) else value
    if types.NoneType in options and (value is None or (isinstance(value, Unquoted) and meant == "None")):
        return None

    def misfit(option: Any) -> tuple[bool, bool, bool]:
        origin = typing.get_origin(option) or option
        is_mapping = origin in _MAPPINGS or dataclasses.is_dataclass(option)
        shape = (is_mapping, origin in _SEQUENCES)
        wrong_shape = shape != (isinstance(meant, Mapping), isinstance(meant, (list, tuple)))
        return wrong_shape, origin is not type(meant), option is str

    errors = []
    kinds = [option for option in options if option is not types.NoneType]
    for option in sorted(kinds, key=misfit):
        try:
            return _convert(value, option, key, recipe)
        except UserError as error:
            errors.append(error)
    if value is not None and all(kind is bool or typing.get_origin(kind) is Literal for kind in kinds):
        words = [word for kind in kinds for word in (("true", "false") if kind is bool else typing.get_args(kind))]
        return _convert(value, Literal[tuple(words)], key, recipe)  # It fails too, and lists the choices of them all.
    raise errors[0]


def _mapping(value: Any, kind: Any, key: str, recipe: Recipe) -> dict[Any, Any]:
    name_kind, item_kind = typing.get_args(kind) or (Any, Any)
    if not isinstance(value, Mapping | None):
        raise recipe.error(key, f"is {reprlib.repr(value)}, but must be a mapping, such as {{name: value}}.")
    # Where null is no value of its own, it takes an inherited entry away.
    keeps_null = item_kind is Any or types.NoneType in options_of(item_kind)
    converted = {}
    for name, item in (value or {}).items():
        if item is not None or keeps_null:
            inner = join(key, name)
            typed_name = str(name) if name_kind is str else _convert(name, name_kind, inner, recipe)
            converted[typed_name] = _convert(item, item_kind, inner, recipe)
    return converted


def _sequence(value: Any, kind: Any, key: str, recipe: Recipe) -> Sequence[Any]:
    items = [] if value is None else value if isinstance(value, (list, tuple)) else [value]
    kinds = typing.get_args(kind) or (Any, ...)
    is_tuple = (typing.get_origin(kind) or kind) is tuple
    if not is_tuple or kinds[-1] is ...:
        kinds = kinds[:1] * len(items)
    if len(items) != len(kinds):
        raise recipe.error(key, f"is {reprlib.repr(value)}, but must be a list of {len(kinds)} in square brackets.")
    converted = [_convert(item, kinds[position], join(key, position), recipe) for position, item in enumerate(items)]
    return tuple(converted) if is_tuple else converted


def _scalar(value: Any, kind: Any) -> Any:
    """Raises ValueError with what the value must be."""
    if typing.get_origin(kind) is Literal:
        return _choice(value, {str(choice): choice for choice in typing.get_args(kind)})
    if isinstance(kind, enum.EnumMeta):
        members: Mapping[str, Any] = kind.__members__
        return _choice(value, {**members, **{str(member.value): member for member in members.values()}})
    if kind is bool:
        if (word := str(value).strip().lower()) not in _TRUTHS:
            raise ValueError("true or false.")
        return _TRUTHS[word]
    if kind in (int, float):
        return _number(value, kind)
    if kind in (str, Path):
        # A number that has lost its spelling is refused: 1.1 may have been typed as 1.10.
        if not isinstance(value, (str, Unquoted, Path)):
            raise ValueError("text. If it is meant as text, put it in quotes.")
        return kind(str(value))
    raise ValueError(f"a {getattr(kind, '__name__', kind)}, which a recipe cannot hold. Declare a plainer type.")


def _choice(value: Any, choices: Mapping[str, Any]) -> Any:
    word = str(value).strip().lower()
    if matches := [name for name in choices if name == str(value)] or [n for n in choices if n.lower() == word]:
        return choices[matches[0]]
    near = difflib.get_close_matches(word, choices, n=1)
    raise ValueError(f"one of {', '.join(choices)}." + (f" Did you mean {near[0]}?" if near else ""))


def _number(value: Any, kind: type) -> float:
    wanted = "a whole number" if kind is int else "a number"
    # Decimal reads the rest from their text, which keeps 1e18 exact, but not YAML's 0x10 and .nan.
    if isinstance(value, Unquoted) and (type(value.value) is int or value.text[-1].isalpha()):
        value = value.value
    try:
        number = Decimal(str(value))
    except InvalidOperation:
        commas = "," in str(value) and isinstance(value, str)
        raise ValueError(f"{wanted}, without commas: 0.5 or 10000." if commas else f"{wanted}.") from None
    if not number.is_finite() or not math.isfinite(number):
        raise ValueError("a finite number.")
    if kind is int and number != number.to_integral_value():
        raise ValueError(f"{wanted}.")
    return int(number) if kind is int else float(number)


def _free_form(value: Any, key: str, recipe: Recipe) -> Any:
    value = value.value if isinstance(value, Unquoted) else value
    if isinstance(value, Mapping):
        return {name: _free_form(item, join(key, name), recipe) for name, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_free_form(item, join(key, position), recipe) for position, item in enumerate(value)]
    if value is None or isinstance(value, (bool, str)):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if not isinstance(value, numbers.Real):
        raise recipe.error(key, f"is a {type(value).__name__}, but a recipe holds only what YAML can.")
    if math.isnan(value):
        raise recipe.error(key, "is NaN, but must be a number.")
    return float(value)


def _check_bounds(value: Any, bounds: Mapping[str, Any], key: str, recipe: Recipe) -> None:
    least, above, most = bounds.get("least"), bounds.get("above"), bounds.get("most")
    if isinstance(value, (list, tuple)):
        for position, item in enumerate(value):
            _check_bounds(item, bounds, join(key, position), recipe)
    elif isinstance(value, (int, float)):
        if least is not None and value < least:
            raise recipe.error(key, f"is {value}, but must be at least {least}.")
        if above is not None and value <= above:
            raise recipe.error(key, f"is {value}, but must be above {above}.")
        if most is not None and value > most:
            raise recipe.error(key, f"is {value}, but must be at most {most}.")
