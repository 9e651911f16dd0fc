"""--dtype: casts a model's weights."""

from msgspec.structs import replace

from streamconv.model.model import Model, with_dtype
from streamconv.model.roles import Role
from streamconv.model.steps import cast_before_arithmetic
from streamconv.tensors import DType, Tensor


def in_dtype(model: Model, dtype: DType) -> Model:
    """Casts the model's float weights to `dtype`. Integers and the model's `precise` tensors stay as they are."""

    def changed(name: Role | str, tensor: Tensor) -> Tensor:
        return cast_before_arithmetic(tensor, dtype) if tensor.dtype.is_float and name not in model.precise else tensor

    return replace(model.with_each_weight(changed), config=model.config and with_dtype(model.config, dtype))
