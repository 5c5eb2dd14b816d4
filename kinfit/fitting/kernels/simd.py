"""A Numba type for a SIMD vector of eight float64 lanes, for kernels with scalar control flow.

Its operations are those of `kinfit.numerics.lanes`. Comparisons return a mask for `where`.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import impl_ret_borrowed, lower_builtin, lower_cast
from numba.core.typeconv import Conversion
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, models, register_model
from numba.np.arrayobj import populate_array

from kinfit.numerics.lanes import DOUBLE_LANE_COUNT, Value, convert

LANE_COUNT = DOUBLE_LANE_COUNT
_LLVM_VECTOR = ir.VectorType(ir.DoubleType(), LANE_COUNT)
_LLVM_MASK = ir.VectorType(ir.IntType(1), LANE_COUNT)


class _LanesType(types.Type):
    def can_convert_from(self, context: Any, other: Any) -> Any:
        return Conversion.safe if isinstance(other, types.Float | types.Integer) else None


class _MaskType(types.Type):
    pass


LANES, _MASK = _LanesType("lanes"), _MaskType("lane_mask")
LANES_QUAD = types.UniTuple(LANES, 4)
register_model(_LanesType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _LLVM_VECTOR))
register_model(_MaskType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _LLVM_MASK))


def _define_intrinsic(definition: Callable[..., Any]) -> Any:
    """Define an intrinsic. Kernels call it without the first argument, the typing context."""
    return intrinsic(definition)


def _emit_broadcast(context: Any, builder: Any, source: Any, target: Any, value: Any) -> Any:
    scalar = Value(builder, context.cast(builder, value, source, types.float64))
    return convert(builder, scalar, _LLVM_VECTOR)


lower_cast(types.Float, _LanesType)(_emit_broadcast)
lower_cast(types.Integer, _LanesType)(_emit_broadcast)


def _make_emitter(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda context, builder, _, values: (
        function(*(Value(builder, value) for value in values)).instruction
    )


def _define_operation(signature: Any, function: Any) -> Any:
    """Make `function`, which accepts traced values, callable with lanes in Numba code."""

    class Template(AbstractTemplate):
        def generic(self, argument_types: Any, keywords: Any) -> Any:
            has_array = any(isinstance(argument, types.Array) for argument in argument_types)
            is_accepted = signature.args[0] in argument_types and not has_array
            return signature if is_accepted and len(argument_types) == len(signature.args) else None

    infer_global(function, types.Function(type("Template", (Template,), {"key": function})))
    lower_builtin(function, *signature.args)(_make_emitter(function))
    return function


def _sum_lanes(vector: Value) -> Any:
    terms = [vector[lane] for lane in range(LANE_COUNT)]
    while half := len(terms) // 2:
        terms = list(map(operator.add, terms[:half], terms[half:], strict=True))
    return terms[0]


_UNARY, _BINARY = LANES(LANES), LANES(LANES, LANES)
for _name in ("add", "iadd", "sub", "isub", "mul", "imul", "truediv"):
    _define_operation(_BINARY, getattr(operator, _name))
for _function in (np.maximum, np.minimum):
    _define_operation(_BINARY, _function)
for _unary_function in (operator.neg, abs, np.sqrt, np.log, np.exp):
    _define_operation(_UNARY, _unary_function)
_define_operation(_MASK(LANES, LANES), operator.eq)

broadcast: Any = intrinsic(lambda _, a: (_UNARY, _make_emitter(lambda vector: vector)))
where: Any = _define_operation(LANES(_MASK, LANES, LANES), lambda *operands: np.where(*operands))
sum_lanes: Any = _define_operation(types.float64(LANES), _sum_lanes)


@_define_intrinsic
def view_as_lanes(_: Any, array: Any) -> Any:
    """View a C-contiguous float64 array as SIMD vectors along its last axis."""
    view_type = types.Array(LANES, array.ndim, "C", aligned=False)

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        source = context.make_array(array)(context, builder, values[0])
        *outer_shape, length = cgutils.unpack_tuple(builder, source.shape)
        *outer_strides, _ = cgutils.unpack_tuple(builder, source.strides)
        view = context.make_array(view_type)(context, builder)
        item_size = length.type(8 * LANE_COUNT)
        populate_array(
            view,
            data=builder.bitcast(source.data, _LLVM_VECTOR.as_pointer()),
            shape=[*outer_shape, builder.udiv(length, length.type(LANE_COUNT))],
            strides=[*outer_strides, item_size],
            itemsize=item_size,
            meminfo=source.meminfo,
        )
        return impl_ret_borrowed(context, builder, view_type, view._getvalue())

    return (view_type(array), emit) if _is_contiguous_float64(array) else None


def _is_contiguous_float64(array_type: Any) -> bool:
    return bool(array_type.dtype == types.float64 and array_type.layout == "C")


def _define_indirect_call(return_type: Any) -> Any:
    """Define an intrinsic that calls the C function at an address with four SIMD vectors."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        address, *arguments = values
        function_type = ir.FunctionType(
            context.get_value_type(return_type), [argument.type for argument in arguments]
        )
        return builder.call(builder.inttoptr(address, function_type.as_pointer()), arguments)

    return intrinsic(lambda _, address, a, b, c, d: (return_type(types.intp, *LANES_QUAD), emit))


call_quad_function = _define_indirect_call(LANES_QUAD)
call_lanes_function = _define_indirect_call(LANES)
