"""The pydantic types of settings. They accept the spellings that users type, such as 1e5 and 8GB."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

T = TypeVar("T")


class Section(BaseModel):
    """The base of every section of the settings: immutable, and without unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, serialize_by_alias=True, defer_build=True)


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    if isinstance(value, str):  # YAML reads 1e5 as a string
        with suppress(ValueError):
            return float(value)
    return value


def _bytes(value: Any) -> int:
    if isinstance(value, str):  # SLURM's 8G means 8GiB
        value = re.sub(r"(?i)([kmgt])$", r"\1iB", value.strip().replace("_", ""))
    try:
        if isinstance(value, str) and not re.fullmatch(r"(?i)[\d.]+ *([kmgt]i?)?b?", value):
            raise ValueError
        return int(TypeAdapter(ByteSize).validate_python(value))
    except ValueError:
        raise ValueError("expected a size such as 500MB, 8GB or 8GiB") from None


def _text(value: Any) -> Any:
    return str(value) if isinstance(value, int | float | Path) else value


def _absolute(path: str) -> str:
    """A path that starts with a placeholder was made absolute before it was concealed."""
    return path if path.startswith("${secret:") else str(Path(path).expanduser().absolute())


def expecting(description: str) -> WrapValidator:
    """Gives a union type one error message, in place of one for each of its members."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"expected {description}") from None

    return WrapValidator(validate)


Integer = Annotated[int, BeforeValidator(_number)]
Count = Annotated[Integer, Field(ge=1, le=10**15)]
CountOrZero = Annotated[Integer, Field(ge=0, le=10**15)]
Real = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_number)]
Positive = Annotated[Real, Field(gt=0)]
NonNegative = Annotated[Real, Field(ge=0)]
Share = Annotated[Real, Field(ge=0, le=1)]
Bytes = Annotated[int, BeforeValidator(_bytes), Field(ge=1)]
Text = Annotated[str, Field(min_length=1, max_length=4096), BeforeValidator(_text)]
AbsolutePath = Annotated[Text, AfterValidator(_absolute)]
Auto = Literal["auto"]


def _as_target(value: Any) -> Any:
    if isinstance(value, str):
        return {"_target_": value}
    if not isinstance(value, dict) or not isinstance(value.get("_target_"), str):
        raise ValueError("expected an import path, or {_target_: module.Class, argument: value}")
    return value


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [] if value is None else [value]


Target = Annotated[dict[str, Any], BeforeValidator(_as_target)]
Kwargs = Annotated[dict[str, Any], BeforeValidator(lambda value: {} if value is None else value)]
OneOrMore = Annotated[list[T], BeforeValidator(_as_list)]


def reason_of(problem: Any) -> str:
    """The message of one of a ValidationError's `errors()`, reworded to follow `key=value:`."""
    return str(problem["msg"]).removeprefix("Value error, ").replace("Input should be", "expected")


def format_bytes(size: float) -> str:
    return ByteSize(size).human_readable(decimal=True, separator=" ")
