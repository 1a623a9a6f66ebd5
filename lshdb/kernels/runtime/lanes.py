"""`Lanes`: a fixed number of values that kernels operate on at once.

They are LLVM vectors, which it maps to the SIMD registers of the target CPU. Each lane is
rounded as a scalar would be and sums have a fixed order, so results do not depend on the CPU.
Lane counts must be constants.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from lshdb.kernels.runtime.target import TARGET_FEATURES as TARGET_FEATURES

_LANE_INDEX = ir.IntType(32)
# Emits a binary operation on two LLVM vectors: (builder, their Lanes type, left, right).
_Operation = Callable[[Any, "Lanes", Any, Any], Any]


class Lanes(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any, count: int) -> None:
        self.dtype, self.count = dtype, count
        super().__init__(f"Lanes({dtype}, {count})")

    @property
    def type_code(self) -> str:
        """LLVM's prefix for floats (f), signed (s) and unsigned (u) integers."""
        return "f" if self.dtype in types.real_domain else "s" if self.dtype.signed else "u"

    @property
    def intrinsic_suffix(self) -> str:
        """The suffix that this type adds to the name of an LLVM intrinsic."""
        return f"v{self.count}{'f' if self.type_code == 'f' else 'i'}{self.dtype.bitwidth}"


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        element = manager.lookup(lanes.dtype).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(element, lanes.count))


def emit_llvm_call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def emit_shuffle(builder: Any, vector: Any, lanes: list[int]) -> Any:
    indices = ir.Constant(ir.VectorType(_LANE_INDEX, len(lanes)), lanes)
    return builder.shuffle_vector(vector, vector, indices)


def _emit_splat(builder: Any, value: Any, count: int) -> Any:
    empty = ir.Constant(ir.VectorType(value.type, 1), None)
    return emit_shuffle(builder, builder.insert_element(empty, value, _LANE_INDEX(0)), [0] * count)


@intrinsic(prefer_literal=True)
def splat(_: Any, value: Any, count: Any) -> Any:
    """Return `count` lanes that all hold `value`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _emit_splat(builder, arguments[0], count.literal_value)

    return Lanes(types.unliteral(value), count.literal_value)(value, count), generate_code


@intrinsic(prefer_literal=True)
def load_lanes(_: Any, address: Any, dtype: Any, count: Any) -> Any:
    """Read `count` values of `dtype` from an address of any alignment."""
    lanes = Lanes(dtype.instance_type, count.literal_value)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = context.get_value_type(lanes)
        return builder.load(
            builder.inttoptr(arguments[0], vector.as_pointer()), align=1, typ=vector
        )

    return lanes(types.int64, dtype, count), generate_code


@intrinsic(prefer_literal=True)
def load_first_lanes(_: Any, address: Any, dtype: Any, count: Any, used_count: Any) -> Any:
    """As `load_lanes`, but read only the first `used_count` values; the other lanes are zero."""
    lanes = Lanes(dtype.instance_type, count.literal_value)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = context.get_value_type(lanes)
        indices = ir.Constant(ir.VectorType(_LANE_INDEX, lanes.count), list(range(lanes.count)))
        mask = builder.icmp_signed("<", indices, _emit_splat(builder, arguments[3], lanes.count))
        pointer = builder.inttoptr(arguments[0], vector.as_pointer())
        name = f"llvm.masked.load.{lanes.intrinsic_suffix}.p0"
        return emit_llvm_call(builder, name, vector, pointer, _LANE_INDEX(1), mask, vector(None))

    return lanes(types.int64, dtype, count, types.int32), generate_code


@intrinsic
def store_lanes(_: Any, address: Any, lanes: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = builder.inttoptr(arguments[0], arguments[1].type.as_pointer())
        builder.store(arguments[1], pointer, align=1)

    return types.void(types.int64, lanes), generate_code


@intrinsic
def multiply_add(_: Any, left: Any, right: Any, addend: Any) -> Any:
    """Return `left * right + addend`, rounded once."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit_llvm_call(
            builder, f"llvm.fma.{left.intrinsic_suffix}", arguments[0].type, *arguments
        )

    return left(left, left, left), generate_code


@intrinsic
def convert_lanes(_: Any, lanes: Any, dtype: Any) -> Any:
    """Convert each lane to `dtype`. Floats become integers by truncation, and must fit."""
    result = Lanes(dtype.instance_type, lanes.count)
    is_widening = result.dtype.bitwidth > lanes.dtype.bitwidth
    if lanes.type_code == "f":
        resize = "fpext" if is_widening else "fptrunc"
        instruction = resize if result.type_code == "f" else f"fpto{result.type_code}i"
    else:
        resize = ("sext" if lanes.type_code == "s" else "zext") if is_widening else "trunc"
        instruction = f"{lanes.type_code}itofp" if result.type_code == "f" else resize

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return getattr(builder, instruction)(arguments[0], context.get_value_type(result))

    return result(lanes, dtype), generate_code


@intrinsic
def reinterpret_lanes(_: Any, lanes: Any, dtype: Any) -> Any:
    """Return the same bits as lanes of `dtype`."""
    bits = lanes.count * lanes.dtype.bitwidth
    result = Lanes(dtype.instance_type, bits // dtype.instance_type.bitwidth)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(result))

    return result(lanes, dtype), generate_code


def _define_unary(name: str) -> Any:
    @intrinsic
    def type_operation(_: Any, lanes: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return emit_llvm_call(
                builder, f"llvm.{name}.{lanes.intrinsic_suffix}", arguments[0].type, *arguments
            )

        return lanes(lanes), generate_code

    return type_operation


count_bits = _define_unary("ctpop")
floor = _define_unary("floor")


def _emit_comparison(builder: Any, lanes: Lanes, relation: str, left: Any, right: Any) -> Any:
    emitters = {"f": builder.fcmp_ordered, "s": builder.icmp_signed, "u": builder.icmp_unsigned}
    return emitters[lanes.type_code](relation, left, right)


@intrinsic
def compare_greater_equal(_: Any, left: Any, right: Any) -> Any:
    """Return a uint64 whose bit i is set if `left >= right` in lane i, for up to 64 lanes."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits = builder.bitcast(
            _emit_comparison(builder, left, ">=", *arguments), ir.IntType(left.count)
        )
        return builder.zext(bits, ir.IntType(64))

    return types.uint64(left, left), generate_code


def _select_instruction(on_floats: str, on_signed: str, on_unsigned: str) -> _Operation:
    names = {"f": on_floats, "s": on_signed, "u": on_unsigned}
    return lambda builder, lanes, left, right: getattr(builder, names[lanes.type_code])(left, right)


def _select_by_comparison(relation: str) -> _Operation:
    return lambda builder, lanes, left, right: builder.select(
        _emit_comparison(builder, lanes, relation, left, right), left, right
    )


def _define_binary(operation: _Operation) -> Any:
    @intrinsic
    def type_operation(_: Any, left: Any, right: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return operation(builder, left, *arguments)

        return left(left, left), generate_code

    return type_operation


def _define_reduction(operation: _Operation) -> Any:
    """Reduce a power of two of lanes to one value, by combining halves repeatedly."""

    @intrinsic
    def type_reduction(_: Any, lanes: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            vector = arguments[0]
            while half := vector.type.count // 2:
                low = emit_shuffle(builder, vector, list(range(half)))
                high = emit_shuffle(builder, vector, list(range(half, 2 * half)))
                vector = operation(builder, lanes, low, high)
            return builder.extract_element(vector, _LANE_INDEX(0))

        return lanes.dtype(lanes), generate_code

    return type_reduction


@intrinsic
def reduce_add_four(_: Any, first: Any, second: Any, third: Any, fourth: Any) -> Any:
    """Return the sum of the lanes of each argument, faster than four `reduce_add` calls."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def add_adjacent_lanes(left: Any, right: Any, count: int) -> Any:
            index_type = ir.VectorType(_LANE_INDEX, count)
            evens, odds = (index_type(list(range(start, 2 * count, 2))) for start in (0, 1))
            halves = [builder.shuffle_vector(left, right, lanes) for lanes in (evens, odds)]
            return _ADD(builder, first, *halves)

        pairs = [
            add_adjacent_lanes(arguments[index], arguments[index + 1], first.count)
            for index in (0, 2)
        ]
        sums = add_adjacent_lanes(pairs[0], pairs[1], first.count)
        while sums.type.count > 4:
            sums = add_adjacent_lanes(sums, sums, sums.type.count // 2)
        return sums

    return Lanes(first.dtype, 4)(first, first, first, first), generate_code


def _define_operator(function: Callable[[Any, Any], Any], operation: _Operation) -> None:
    """An `overload` would be shorter, but compiles a function for each operator and type."""

    def get_result_type(left: Any, right: Any) -> Lanes | None:
        return left if isinstance(left, Lanes) and left == right else None

    type_callable(function)(lambda _: get_result_type)
    lower_builtin(function, Lanes, Lanes)(
        lambda _, builder, signature, values: operation(builder, signature.return_type, *values)
    )


_ADD = _select_instruction("fadd", "add", "add")

minimum = _define_binary(_select_by_comparison("<"))
maximum = _define_binary(_select_by_comparison(">"))
reduce_add = _define_reduction(_ADD)
reduce_min = _define_reduction(_select_by_comparison("<"))

# Both operands of an operator are lanes of one type.
_define_operator(operator.add, _ADD)
_define_operator(operator.sub, _select_instruction("fsub", "sub", "sub"))
_define_operator(operator.mul, _select_instruction("fmul", "mul", "mul"))
_define_operator(operator.truediv, _select_instruction("fdiv", "", ""))
_define_operator(operator.and_, _select_instruction("", "and_", "and_"))
_define_operator(operator.or_, _select_instruction("", "or_", "or_"))
_define_operator(operator.xor, _select_instruction("", "xor", "xor"))
_define_operator(operator.lshift, _select_instruction("", "shl", "shl"))
_define_operator(operator.rshift, _select_instruction("", "ashr", "lshr"))
