"""The base class of a config's sections, and the types of value that they share."""

from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    model_validator,
)

Conflict = tuple[tuple[str, ...], str]  # the keys that disagree, and how


class Conflicts(ValueError):
    def __init__(self, conflicts: list[Conflict]) -> None:
        super().__init__("; ".join(message for _, message in conflicts))
        self.conflicts = conflicts


def _whole_number(value: Any) -> Any:
    """Read '1e4' and '10_000' as integers."""
    if isinstance(value, bool):
        raise ValueError("should be a whole number")
    if isinstance(value, str):
        with suppress(ArithmeticError):
            number = Decimal(value)
            if abs(number) < 2**63 and number == int(number):
                return int(number)
    return value


Natural = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_whole_number)]
Count = Annotated[int, Field(ge=1, lt=2**31), BeforeValidator(_whole_number)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Name = Annotated[str, Field(pattern=r"^[^\x00]+$")]
CodePath = Annotated[str, Field(pattern=r"^([^\x00]+\.py|\w+(\.\w+)*):\w+$")]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        validate_by_name=True,
        serialize_by_alias=True,
        defer_build=True,
    )

    def conflicts(self) -> Iterator[Conflict]:
        return iter(())

    @model_validator(mode="after")
    def _refuse_conflicts(self) -> Self:
        if conflicts := list(self.conflicts()):
            raise Conflicts(conflicts)
        return self


class Component(Section):
    """A class of your own."""

    path: CodePath
    """`file.py:ClassName`, or `module:ClassName` for one that is installed."""
    args: dict[str, JsonValue] = {}
    """Keyword arguments for its constructor."""
