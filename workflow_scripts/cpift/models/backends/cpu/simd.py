"""A numba type for an fp32 SIMD register, with its intrinsics.

LLVM does not auto-vectorize the short loops of attention, so the kernels use these explicitly. Arrays may hold fp32,
bf16 (as uint16) or booleans. Numba's cache does not detect changes to this file: after editing it, delete the
`__pycache__` in this directory.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANE_COUNT = 16 if binding.get_host_cpu_features().get("avx512f") else 8
NEAR_MIN_FLOAT = -3e38

Vector = Any
_FLOAT_VECTOR, _INT_VECTOR = ir.VectorType(ir.FloatType(), LANE_COUNT), ir.VectorType(ir.IntType(32), LANE_COUNT)
inline_jit = njit(forceinline=True, error_model="numpy")
_intrinsic: Callable[[Any], Any] = intrinsic  # Untyped, because callers omit an intrinsic's first parameter.


class _VectorType(types.Type):
    pass


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, value_type: _VectorType) -> None:
        super().__init__(manager, value_type, _FLOAT_VECTOR)


_vector_type = _VectorType("lanes")


def _emit_broadcast(builder: Any, scalar: Any) -> Any:
    """Emit LLVM IR that copies `scalar` to every lane of a vector."""
    single = builder.insert_element(ir.VectorType(scalar.type, LANE_COUNT)(None), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(single, single, _INT_VECTOR(None))


def _emit_call(builder: Any, name: str, return_type: Any, *arguments: Any) -> Any:
    """Emit a call to the LLVM function `name`, declaring the function if necessary."""
    value_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, value_type, name), arguments)


def _define_vector_intrinsic(emit: Callable[..., Any], return_type: Any = _vector_type) -> Any:
    """Create a numba intrinsic whose LLVM IR comes from `emit`. Scalar operands are broadcast to every lane."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        operands = zip(cgutils.unpack_tuple(builder, arguments[0]), signature.args[0], strict=True)
        vectors = [
            value
            if value_type == _vector_type
            else _emit_broadcast(builder, context.cast(builder, value, value_type, types.float32))
            for value, value_type in operands
        ]
        return emit(builder, *vectors)

    return intrinsic(lambda _, *operands: (return_type(types.StarArgTuple.from_types(operands)), generate_code))


def _overload_operator(instruction: str, *operators: Any) -> None:
    """Implement the Python `operators` for vectors with the LLVM `instruction`."""
    operation = _define_vector_intrinsic(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"]))
    for python_operator in operators:
        overload(python_operator, jit_options={"forceinline": True})(
            lambda a, b: (lambda a, b: operation(a, b)) if _vector_type in (a, b) else None
        )


_overload_operator("fadd", operator.add, operator.iadd)
_overload_operator("fsub", operator.sub, operator.isub)
_overload_operator("fmul", operator.mul, operator.imul)
_overload_operator("fdiv", operator.truediv)


def _emit_reduce_sum(builder: Any, vector: Any) -> Any:
    total = _emit_call(builder, f"llvm.vector.reduce.fadd.v{LANE_COUNT}f32", ir.FloatType(), ir.FloatType()(0), vector)
    total.fastmath.add("reassoc")
    return total


broadcast = _define_vector_intrinsic(lambda _, vector: vector)
select_if_less = _define_vector_intrinsic(
    lambda builder, a, b, if_true, if_false: builder.select(builder.fcmp_ordered("<", a, b), if_true, if_false)
)
sqrt = _define_vector_intrinsic(
    lambda builder, vector: _emit_call(builder, f"llvm.sqrt.v{LANE_COUNT}f32", _FLOAT_VECTOR, vector)
)
reduce_sum = _define_vector_intrinsic(_emit_reduce_sum, types.float32)
reduce_max = _define_vector_intrinsic(
    lambda b, v: _emit_call(b, f"llvm.vector.reduce.fmax.v{LANE_COUNT}f32", ir.FloatType(), v), types.float32
)
_low_bits_as_exponent = _define_vector_intrinsic(
    lambda b, v: b.bitcast(b.shl(b.bitcast(v, _INT_VECTOR), _INT_VECTOR(23)), _FLOAT_VECTOR)
)


@inline_jit
def exp(x: Vector) -> Vector:
    """Approximate e**x in each lane to a few ULPs. The result is 0 for x < -80, and `x` is clamped to at most 80."""
    x = select_if_less(80, x, 80, x)
    # Adding 1.5 · 2²³ rounds x / ln 2 to an integer in the low mantissa bits. 127 is the fp32 exponent bias.
    shifted = x * 1.44269504089 + (12582912 + 127)
    exponent = shifted - (12582912 + 127)
    r = x - exponent * 0.693359375 + exponent * 2.12194440e-4
    series = 1 + r * (1 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720))))))
    return select_if_less(x, -80, 0, series * _low_bits_as_exponent(shifted))


def _emit_element_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> tuple[Any, Any]:
    """Return the pointer to `array[index]`, and the number of elements from there to the end of the last axis."""
    value_type = signature.args[0]
    array = context.make_array(value_type)(context, builder, arguments[0])
    typed_indices = zip(cgutils.unpack_tuple(builder, arguments[1]), signature.args[1], strict=True)
    index = [context.cast(builder, value, integer, types.intp) for value, integer in typed_indices]
    width = cgutils.unpack_tuple(builder, array.shape)[-1]
    return cgutils.get_item_pointer(context, builder, value_type, array, index), builder.sub(width, index[-1])


def _emit_masked_access(builder: Any, pointer: Any, remaining: Any, element_type: Any, value: Any = None) -> Any:
    """Emit a vector load from `pointer`, or a store if `value` is set, of at most `remaining` lanes."""
    vector = ir.VectorType(element_type, LANE_COUNT)
    pointer, loaded = builder.bitcast(pointer, vector.as_pointer()), cgutils.alloca_once(builder, vector)
    with builder.if_else(builder.icmp_signed(">=", remaining, remaining.type(LANE_COUNT)), likely=True) as (
        full,
        partial,
    ):
        with full:
            builder.store(value, pointer, align=1) if value else builder.store(builder.load(pointer, align=1), loaded)
        with partial:
            lane_indices = ir.VectorType(remaining.type, LANE_COUNT)(list(range(LANE_COUNT)))
            mask = builder.icmp_signed("<", lane_indices, _emit_broadcast(builder, remaining))
            alignment = ir.IntType(32)(1)
            suffix = f"v{LANE_COUNT}{element_type.intrinsic_name}.p0"
            if value:
                _emit_call(builder, f"llvm.masked.store.{suffix}", ir.VoidType(), value, pointer, alignment, mask)
            else:
                values = _emit_call(
                    builder, f"llvm.masked.load.{suffix}", vector, pointer, alignment, mask, vector(None)
                )
                builder.store(values, loaded)
    return builder.load(loaded)


@_intrinsic
def load_vector(_: Any, array: Any, index: Any) -> Any:
    """Load `LANE_COUNT` elements of `array` as fp32, starting at `index`. Lanes past the end of the last axis are 0."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _emit_element_pointer(context, builder, signature, arguments)
        values = _emit_masked_access(builder, *address, context.get_data_type(array.dtype))
        if array.dtype == types.uint16:
            return builder.bitcast(builder.shl(builder.zext(values, _INT_VECTOR), _INT_VECTOR(16)), _FLOAT_VECTOR)
        return builder.uitofp(values, _FLOAT_VECTOR) if array.dtype == types.boolean else values

    return _vector_type(array, index), generate_code


@_intrinsic
def store_vector(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Store `vector` in `array`, starting at `index`. Lanes past the end of the last axis are skipped."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        value, element_type = arguments[2], context.get_data_type(array.dtype)
        if array.dtype == types.uint16:  # Convert to bf16, rounding to nearest with ties to even.
            bits = builder.bitcast(value, _INT_VECTOR)
            rounding_bias = builder.add(
                builder.and_(builder.lshr(bits, _INT_VECTOR(16)), _INT_VECTOR(1)), _INT_VECTOR(0x7FFF)
            )
            value = builder.trunc(
                builder.lshr(builder.add(bits, rounding_bias), _INT_VECTOR(16)), ir.VectorType(element_type, LANE_COUNT)
            )
        _emit_masked_access(
            builder, *_emit_element_pointer(context, builder, signature, arguments), element_type, value
        )

    return types.void(array, index, vector), generate_code


@_intrinsic
def load_broadcast(_: Any, array: Any, index: Any) -> Any:
    """Load the fp32 element `array[index]` into every lane, without numba's check for negative indices."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _emit_broadcast(builder, builder.load(_emit_element_pointer(context, builder, signature, arguments)[0]))

    return _vector_type(array, index), generate_code
