"""Kernels that are traced: their Python code runs once, on symbolic arguments, and emits SIMD code.

Python's own loops, lists and conditions are resolved at compile time. `iterate`, `iterate_while`
and `run_if` make run-time control flow, and `Variables` carries values across it. Tracing skips
Numba's type inference, which would take most of the compilation time.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial, wraps
from types import FunctionType
from typing import Any, NamedTuple, cast

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from kinfit.numerics.jit import compile_nonallocating_kernel
from kinfit.numerics.lanes import (
    INDEX_TYPE,
    Lanes,
    Value,
    convert,
    stack_lanes,
    wrap_instruction,
)

_OFFSET_TYPE = ir.IntType(64)


class LaneSlice(NamedTuple):
    """Indexes one SIMD vector on the last axis of an array, which must be padded to hold it."""

    start: Lanes
    lane_count: int


class TracedArray:
    """A C-contiguous array. There are no bounds checks, and only a constant index may be negative.

    An integer vector as an index gathers or scatters, like a NumPy index array.
    """

    def __init__(self, builder: Any, data: Any, element: Any, shape: Sequence[Lanes]) -> None:
        self.builder, self.data, self.element, self.shape = builder, data, element, tuple(shape)

    def __getitem__(self, index: Any) -> Lanes:
        index = index if type(index) is tuple else (index,)
        pointers = self._compute_pointers(index)
        if len(index) < len(self.shape):
            return TracedArray(self.builder, pointers[0], self.element, self.shape[len(index) :])
        loads = [self.builder.load(pointer, align=1) for pointer in pointers]
        values = [wrap_instruction(self.builder, load) for load in loads]
        return stack_lanes(values) if len(values) > 1 else values[0]

    def __setitem__(self, index: Any, value: Lanes) -> None:
        pointers = self._compute_pointers(index if type(index) is tuple else (index,))
        for lane, pointer in enumerate(pointers):
            source = value[lane] if len(pointers) > 1 and isinstance(value, Value) else value
            self.builder.store(
                convert(self.builder, source, pointer.type.pointee), pointer, align=1
            )

    def shift(self, *index: Lanes) -> TracedArray:
        """Return the array of the same shape whose first element is ``self[index]``."""
        return TracedArray(self.builder, self._compute_pointers(index)[0], self.element, self.shape)

    def prefetch(self, offset: Lanes) -> None:
        """Prefetch ``flat[offset]`` into the CPU cache. `offset` may be out of bounds."""
        pointer = self.builder.bitcast(self._offset_pointer(self.data, offset), cgutils.voidptr_t)
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[INDEX_TYPE] * 3])
        name = "llvm.prefetch.p0"
        function = cgutils.get_or_insert_function(self.builder.module, function_type, name)
        # The constants mean: for reading, highest temporal locality, data cache.
        self.builder.call(function, [pointer, INDEX_TYPE(0), INDEX_TYPE(3), INDEX_TYPE(1)])

    def _offset_pointer(self, pointer: Any, offset: Lanes) -> Any:
        return self.builder.gep(pointer, [convert(self.builder, offset, _OFFSET_TYPE)])

    def _compute_pointers(self, index: tuple[Any, ...]) -> list[Any]:
        offset, lane_offsets, stride = 0, 0, 1
        for axis in reversed(range(len(self.shape))):
            position = index[axis] if axis < len(index) else 0
            if isinstance(position, LaneSlice):
                offset += position.start
            elif isinstance(position, Value) and position.lane_count > 1:
                lane_offsets += position * stride
            else:
                is_from_end = isinstance(position, int) and position < 0
                offset += (position + self.shape[axis] if is_from_end else position) * stride
            stride *= self.shape[axis]
        pointer = self._offset_pointer(self.data, offset)
        if isinstance(index[-1], LaneSlice):
            vector_type = ir.VectorType(self.element, index[-1].lane_count)
            return [self.builder.bitcast(pointer, vector_type.as_pointer())]
        if not isinstance(lane_offsets, Value):
            return [pointer]
        lanes = range(lane_offsets.lane_count)
        return [self._offset_pointer(pointer, lane_offsets[lane]) for lane in lanes]


class Variables:
    """A list whose assignments take effect at run time. `initial_values` set the types."""

    def __init__(self, *initial_values: Lanes) -> None:
        self._builder = builder = initial_values[0].builder
        self._pointers = [
            cgutils.alloca_once_value(builder, value.instruction) for value in initial_values
        ]

    def __iter__(self) -> Iterator[Lanes]:
        return iter([self[index] for index in range(len(self._pointers))])

    def __getitem__(self, index: int) -> Lanes:
        return Value(self._builder, self._builder.load(self._pointers[index]))

    def __setitem__(self, index: int, value: Lanes) -> None:
        pointer = self._pointers[index]
        self._builder.store(convert(self._builder, value, pointer.type.pointee), pointer)

    def assign(self, *values: Lanes) -> None:
        """Assign all elements."""
        for index, value in enumerate(values):
            self[index] = value


def iterate_while(builder: Any, compute_condition: Callable[[], Lanes]) -> Iterator[None]:
    """Repeat the body of a ``for`` statement at run time, while a scalar condition holds."""
    header, body, end = (builder.append_basic_block() for _ in range(3))
    builder.branch(header)
    builder.position_at_end(header)
    builder.cbranch(compute_condition().instruction, body, end)
    builder.position_at_end(body)
    yield
    builder.branch(header)
    builder.position_at_end(end)


def iterate(stop: Lanes, step: int = 1, start: Lanes = 0) -> Iterator[Lanes]:
    """Loop over ``range(start, stop, step)`` at run time."""
    counter = Variables(stop)
    counter[0] = start
    for _ in iterate_while(stop.builder, lambda: counter[0] < stop):
        yield counter[0]
        counter[0] += step


def iterate_lanes(voxel_count: Lanes, lane_count: int) -> Iterator[LaneSlice]:
    """Loop at run time over the SIMD vectors that cover `voxel_count` voxels."""
    for start in iterate(voxel_count, lane_count):
        yield LaneSlice(start, lane_count)


def run_if(condition: Lanes) -> AbstractContextManager[Any]:
    """Run the body of a ``with`` statement only where the scalar `condition` holds."""
    return cast("AbstractContextManager[Any]", condition.builder.if_then(condition.instruction))


def compile_traced_kernel[Function: Callable[..., None]](function: Function) -> Function:
    """Trace and compile `function` on first use, without the GIL, and cache it.

    Positional arguments are numbers, C-contiguous arrays, None, or tuples of them. Keyword
    arguments are compile-time constants, which their `repr` must identify.
    """

    @cache
    def specialize(**constants: Any) -> Any:
        run_body = define_traced_function(partial(function, **constants))
        # The name keeps the specialisations apart, in the cache and in the linker.
        identity = FunctionType(function.__code__, function.__globals__)
        digest = hashlib.sha256(repr(constants).encode()).hexdigest()[:12]
        identity.__qualname__ = run_body.__qualname__ = f"{function.__name__}_{digest}"
        return compile_nonallocating_kernel(run_body, cached_as=identity)

    @wraps(function)
    def run_kernel(*arguments: Any, **constants: Any) -> None:
        specialize(**constants)(*arguments)

    return cast(Function, run_kernel)


def define_traced_function(function: Callable[..., None]) -> Callable[..., None]:
    """Return a function for Numba to compile, whose body is the trace of `function`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        function(*_wrap_argument(context, builder, signature.args[0], values[0]))

    body: Any = intrinsic(lambda _, arguments: (types.none(arguments), emit))

    def run_body(*arguments: Any) -> None:
        body(arguments)

    return run_body


def _wrap_argument(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    if isinstance(kind, types.BaseTuple):
        members = zip(kind, cgutils.unpack_tuple(builder, value, len(kind)), strict=True)
        items = tuple(_wrap_argument(context, builder, *member) for member in members)
        return kind.instance_class(*items) if isinstance(kind, types.BaseNamedTuple) else items
    if isinstance(kind, types.Array):
        if kind.layout != "C":
            raise TypeError(f"A traced kernel needs C-contiguous arrays, got {kind}.")
        array = context.make_array(kind)(context, builder, value)
        shape = [Value(builder, size) for size in cgutils.unpack_tuple(builder, array.shape)]
        return TracedArray(builder, array.data, context.get_data_type(kind.dtype), shape)
    return None if kind == types.none else wrap_instruction(builder, value)
