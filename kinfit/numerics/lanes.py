"""Symbolic SIMD vectors: a NumPy expression on them emits vector instructions.

A value holds booleans, integers or floats, in one lane (a scalar) or in one lane for each voxel.
The lane count sets the precision: floats are float32 in `SINGLE_LANE_COUNT` lanes, else float64.
Scalars and Python numbers are broadcast.
"""

from collections.abc import Callable
from functools import partial, reduce
from operator import mul
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numpy.lib.mixins import NDArrayOperatorsMixin

DOUBLE_LANE_COUNT, SINGLE_LANE_COUNT = 8, 16
type Lanes = Any
"""In a traced kernel: a `Value`, a Python number, or an array or sequence of them."""

INDEX_TYPE = ir.IntType(32)
_BOOL, _INTEGER, _FLOAT = range(3)  # The kinds, in the order of promotion.


class Value(NDArrayOperatorsMixin):
    """The result of an instruction that `builder` has emitted."""

    def __init__(self, builder: Any, instruction: Any) -> None:
        self.builder, self.instruction = builder, instruction
        self.lane_count: int = getattr(instruction.type, "count", 1)
        self.kind = _get_kind(instruction.type)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **_: Any) -> Any:
        # The keyword `out` comes from an augmented assignment, which also rebinds its target.
        if any(
            isinstance(item, NDArrayOperatorsMixin) > isinstance(item, Value) for item in operands
        ):
            return NotImplemented
        return _OPERATIONS[ufunc.__name__](*operands)

    def __array_function__(self, function: Any, _: Any, operands: Any, __: Any) -> Any:
        return _OPERATIONS[function.__name__](*operands)

    def __bool__(self) -> bool:
        raise TypeError("A traced value is unknown at compile time; use np.where or run_if.")

    def __getitem__(self, lane: int) -> Lanes:
        return Value(self.builder, self.builder.extract_element(self.instruction, INDEX_TYPE(lane)))

    def astype(self, scalar_type: type) -> Lanes:
        """Convert to `float`, or to `int` by truncation."""
        kind = _FLOAT if scalar_type is float else _INTEGER
        return Value(self.builder, convert(self.builder, self, _get_type(kind, self.lane_count)))

    def any(self) -> Lanes:
        """Return whether this mask is set in any lane."""
        bits = self.builder.bitcast(self.instruction, ir.IntType(self.lane_count))
        return Value(self.builder, self.builder.icmp_unsigned("!=", bits, bits.type(0)))


def _get_kind(llvm_type: Any) -> int:
    element = getattr(llvm_type, "element", llvm_type)
    if isinstance(element, ir.IntType):
        return _BOOL if element.width == 1 else _INTEGER
    return _FLOAT


def _get_type(kind: int, lane_count: int) -> Any:
    if lane_count == 1:
        return (ir.IntType(1), ir.IntType(64), ir.DoubleType())[kind]
    float_type = ir.FloatType() if lane_count == SINGLE_LANE_COUNT else ir.DoubleType()
    return ir.VectorType((ir.IntType(1), INDEX_TYPE, float_type)[kind], lane_count)


def convert(builder: Any, operand: Lanes, target: Any) -> Any:
    """Return an instruction or constant of the LLVM type `target` that holds `operand`."""
    element, kind = getattr(target, "element", target), _get_kind(target)
    if not isinstance(operand, Value):
        constant = element(float(operand) if kind == _FLOAT else int(operand))
        return constant if element is target else target([constant] * target.count)
    source = operand.instruction
    if source.type == target:
        return source
    if operand.lane_count == 1 and element is not target:
        scalar = convert(builder, operand, element)
        vector = builder.insert_element(target(ir.Undefined), scalar, INDEX_TYPE(0))
        return builder.shuffle_vector(vector, vector, ir.VectorType(INDEX_TYPE, target.count)(None))
    if operand.kind == kind == _FLOAT:
        opcode = "fpext" if isinstance(element, ir.DoubleType) else "fptrunc"
    elif operand.kind == kind:
        opcode = "sext" if element.width > INDEX_TYPE.width else "trunc"
    elif operand.kind == _BOOL:
        opcode = "uitofp" if kind == _FLOAT else "zext"
    else:
        opcode = "sitofp" if kind == _FLOAT else "fptosi"
    return getattr(builder, opcode)(source, target)


def wrap_instruction(builder: Any, instruction: Any) -> Lanes:
    """Return the value of `instruction`, converted to the precision of its lane count."""
    value = Value(builder, instruction)
    return Value(builder, convert(builder, value, _get_type(value.kind, value.lane_count)))


def _promote(*operands: Lanes, like: Lanes = None, min_kind: int = _BOOL) -> tuple[Any, ...]:
    """Return the builder, the common kind, and the instructions of `operands` in a common type."""
    values = [operand for operand in (*operands, like) if isinstance(operand, Value)]
    kinds = (
        item.kind if isinstance(item, Value) else "bif".index(np.result_type(item).kind)
        for item in operands
    )
    builder, kind = values[0].builder, max(min_kind, *kinds)
    target = _get_type(kind, max(value.lane_count for value in values))
    return builder, kind, *(convert(builder, operand, target) for operand in operands)


def broadcast_like(operand: Lanes, like: Lanes) -> Lanes:
    """Return `operand` in as many lanes as `like` has."""
    builder, _, instruction = _promote(operand, like=like)
    return Value(builder, instruction)


def stack_lanes(scalars: list[Lanes]) -> Lanes:
    """Return the vector with one of `scalars` in each lane."""
    builder, target = scalars[0].builder, _get_type(scalars[0].kind, len(scalars))
    vector = target(ir.Undefined)
    for lane, scalar in enumerate(scalars):
        element = convert(builder, scalar, target.element)
        vector = builder.insert_element(vector, element, INDEX_TYPE(lane))
    return Value(builder, vector)


def _is_integer_constant(operand: Lanes, constant: int) -> bool:
    return type(operand) is int and operand == constant


def _apply_arithmetic(opcode: str, a: Lanes, b: Lanes) -> Lanes:
    # The integers 0 and 1 mark structural constants, such as the entries of a sparse Jacobian.
    identity = int(opcode in ("mul", "div"))
    if _is_integer_constant(b, identity):
        return a
    if opcode in ("add", "mul") and _is_integer_constant(a, identity):
        return b
    if opcode == "mul" and (_is_integer_constant(a, 0) or _is_integer_constant(b, 0)):
        return 0
    builder, kind, *operands = _promote(a, b, min_kind=_FLOAT if opcode == "div" else _INTEGER)
    if kind == _FLOAT:
        return Value(builder, getattr(builder, f"f{opcode}")(*operands, flags=("contract",)))
    return Value(builder, getattr(builder, opcode)(*operands))


def _apply_bitwise(opcode: str, a: Lanes, b: Lanes) -> Lanes:
    builder, _, *operands = _promote(a, b)
    return Value(builder, getattr(builder, opcode)(*operands))


def _compare(predicate: str, a: Lanes, b: Lanes) -> Lanes:
    builder, kind, *operands = _promote(a, b, min_kind=_INTEGER)
    emit = builder.fcmp_ordered if kind == _FLOAT else builder.icmp_signed
    return Value(builder, emit(predicate, *operands))


def _select(condition: Lanes, a: Lanes, b: Lanes) -> Lanes:
    if not isinstance(condition, Value):
        return a if condition else b
    builder, _, *operands = _promote(a, b, like=condition)
    return Value(builder, builder.select(condition.instruction, *operands))


def _call_math(name: str, a: Lanes) -> Lanes:
    builder, _, operand = _promote(a, min_kind=_FLOAT)
    suffix = {1: "f64", SINGLE_LANE_COUNT: f"v{SINGLE_LANE_COUNT}f32"}
    symbol = f"llvm.{name}.{suffix.get(a.lane_count, f'v{a.lane_count}f64')}"
    function_type = ir.FunctionType(operand.type, [operand.type])
    function = cgutils.get_or_insert_function(builder.module, function_type, symbol)
    return Value(builder, builder.call(function, [operand]))


def compute_positive_log(x: Lanes) -> Lanes:
    """Return the logarithm of a positive, finite, normal vector, without a library call."""
    builder, is_single = x.builder, x.lane_count == SINGLE_LANE_COUNT
    float_type, fraction_width, term_count = (
        (np.float32, 23, 4) if is_single else (np.float64, 52, 9)
    )
    bits_type = ir.VectorType(ir.IntType(np.finfo(float_type).bits), x.lane_count)
    shift = convert(builder, fraction_width, bits_type)
    origin = convert(builder, int.from_bytes(float_type(0.5**0.5).tobytes(), "little"), bits_type)
    # x is 2^exponent times a mantissa between the square roots of 1/2 and 2.
    bits = builder.bitcast(x.instruction, bits_type)
    exponent = builder.ashr(builder.sub(bits, origin), shift)
    mantissa_bits = builder.sub(bits, builder.shl(exponent, shift))
    mantissa: Lanes = Value(builder, builder.bitcast(mantissa_bits, x.instruction.type))
    ratio = (mantissa - 1) / (mantissa + 1)
    square, series = ratio * ratio, 0
    for term in reversed(range(term_count)):
        series = series * square + 2 / (2 * term + 1)
    return wrap_instruction(builder, exponent) * np.log(2) + ratio * series


def _compute_log(x: Lanes) -> Lanes:
    if x.lane_count == 1:
        return _call_math("log", x)
    special = _select(x == 0, -np.inf, _select(x > 0, x, np.nan))
    return _select((x > 0) & (x < np.inf), compute_positive_log(x), special)


def clip(value: Lanes, low: Lanes, high: Lanes) -> Lanes:
    """Clamp `value` to [`low`, `high`]. In a kernel, NaN maps to `low`."""
    return np.minimum(np.maximum(value, low), high)


_PREDICATES = {
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
    "equal": "==",
}
_OPERATIONS: dict[str, Callable[..., Lanes]] = {
    **{
        name: partial(_apply_arithmetic, name[:3])
        for name in ("add", "subtract", "multiply", "divide")
    },
    **{name: partial(_compare, predicate) for name, predicate in _PREDICATES.items()},
    **{name: partial(_call_math, name) for name in ("sqrt", "exp", "floor")},
    "absolute": partial(_call_math, "fabs"),
    "bitwise_and": partial(_apply_bitwise, "and_"),
    "bitwise_or": partial(_apply_bitwise, "or_"),
    "invert": lambda mask: _apply_bitwise("xor", mask, True),
    "negative": lambda a: Value(a.builder, a.builder.fneg(a.instruction)),
    "power": lambda a, exponent: reduce(mul, [a] * exponent),
    "hypot": lambda a, b: np.sqrt(a * a + b * b),
    "isnan": lambda a: ~(a == a),
    "log": _compute_log,
    "where": _select,
    # Unlike NumPy's, these two return the second argument if either is NaN.
    "maximum": lambda a, b: _select(a > b, a, b),
    "minimum": lambda a, b: _select(a < b, a, b),
    "fmax": lambda a, b: _select((a > b) | np.isnan(b), a, b),
    "fmin": lambda a, b: _select((a < b) | np.isnan(b), a, b),
}
