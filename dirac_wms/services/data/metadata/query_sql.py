"""Compiles a query to SQL that is true for a row of the catalogue exactly when the ClassAd library's is.

SQL has three truth values and ClassAds have four: comparing text with a number is an error, which unlike
undefined ends an `&&` or an `||`. So each part is computed as a small number.
"""

import operator
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

from dirac_wms.core.metadata import Value
from dirac_wms.db.tables import catalogue
from dirac_wms.db.tables.data_tables import file_metadata
from dirac_wms.jdl.classads.metadata_query import Comparison, Condition, Junction
from dirac_wms.services.data.metadata.rows import KINDS, folded

Sql = sa.ColumnElement[Any]

_FALSE, _TRUE, _UNDEFINED, _ERROR = range(4)
_OPERATORS: dict[str, Callable[[Sql, Value], Sql]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_ROW = file_metadata.alias("entry")


class _Greatest(FunctionElement[int]):
    type = sa.Integer()
    inherit_cache = True


@compiles(_Greatest)
def _greatest(element: _Greatest, compiler: SQLCompiler, **options: Any) -> str:
    name = "max" if compiler.dialect.name == "sqlite" else "greatest"
    return f"{name}({compiler.process(element.clauses, **options)})"


def is_true(condition: Condition, file_id: sa.Column[Any] = catalogue.c.id) -> sa.ColumnElement[bool]:
    """For the file that this column of the enclosing query names."""
    if isinstance(condition, Junction) and condition.operator == "&&":
        return sa.and_(*(is_true(part, file_id) for part in condition.parts))
    return _truth(condition, file_id) == _code(_TRUE)


def _code(number: int) -> Sql:
    return sa.literal_column(f"{number:d}", sa.Integer)


def _truth(condition: Condition, file_id: sa.Column[Any]) -> Sql:
    if isinstance(condition, Comparison):
        return _of_comparison(condition, file_id)
    # The first part that ends it decides, and failing that any undefined one. Each part gets a rank above
    # its truth value, so that it is written only once and the SQL grows no faster than the query.
    ending, neutral = (_FALSE, _TRUE) if condition.operator == "&&" else (_TRUE, _FALSE)
    ranked = []
    for rank, part in zip(range(len(condition.parts), 0, -1), condition.parts, strict=True):
        ranks = {ending: 4 * rank + ending, _ERROR: 4 * rank + _ERROR, _UNDEFINED: _UNDEFINED}
        cases = [(_code(truth), _code(number)) for truth, number in ranks.items()]
        ranked.append(sa.case(*cases, value=_truth(part, file_id), else_=_code(neutral)))
    return _Greatest(*ranked) % _code(4)


def _of_comparison(comparison: Comparison, file_id: sa.Column[Any]) -> Sql:
    key, sign, constants = comparison
    yes, no = (_FALSE, _TRUE) if sign in ("=!=", "!member") else (_TRUE, _FALSE)
    if sign in _OPERATORS:
        holds, if_missing = _compared(_OPERATORS[sign], constants[0]), _UNDEFINED
        # It is NULL for a value of the other type.
        truth: Sql = sa.func.coalesce(holds, _code(_ERROR))
    elif sign.endswith("member"):
        truth, if_missing = sa.case((_is_among(constants), _code(yes)), else_=_code(no)), _UNDEFINED
    elif constants:
        truth, if_missing = sa.case((_is_identical(constants[0]), _code(yes)), else_=_code(no)), no
    else:
        truth, if_missing = _code(no), yes
    entry = sa.select(truth).where(_ROW.c.file_id == file_id, _ROW.c.name == key.lower())
    return sa.func.coalesce(
        entry.correlate(file_id.table).scalar_subquery(), _code(if_missing), type_=sa.Integer
    )


def _compared(compare: Callable[[Sql, Value], Sql], constant: Value) -> Sql:
    """Two integers are compared exactly, and an integer with a real as two reals. A boolean is 0 or 1."""
    if isinstance(constant, str):
        return compare(_ROW.c.folded, folded(constant))
    as_reals = compare(_ROW.c.number, float(constant))
    if isinstance(constant, float):
        return as_reals
    return sa.func.coalesce(compare(_ROW.c.whole, int(constant)), as_reals)


def _is_among(constants: Sequence[Value]) -> Sql:
    ways: list[Sql] = []
    if texts := [folded(each) for each in constants if isinstance(each, str)]:
        ways.append(_ROW.c.folded.in_(texts))
    # Once the library has met a real in the list, it compares the rest as reals too.
    numbers = [each for each in constants if not isinstance(each, str)]
    integers = list(map(int, takewhile(lambda each: isinstance(each, int), numbers)))
    if reals := list(map(float, numbers[len(integers) :])):
        ways.append(_ROW.c.number.in_(reals))
    if integers:
        ways.append(_ROW.c.whole.in_(integers))
        ways.append(_ROW.c.whole.is_(None) & _ROW.c.number.in_(list(map(float, integers))))
    return sa.or_(sa.false(), *ways)


def _is_identical(constant: Value) -> Sql:
    if isinstance(constant, str):
        return _ROW.c.text == constant
    is_equal = _ROW.c.number == constant if isinstance(constant, float) else _ROW.c.whole == int(constant)
    return (_ROW.c.kind == KINDS[type(constant)]) & is_equal
