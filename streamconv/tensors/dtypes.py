"""Element types, with the names that each container gives them."""

from enum import Enum


class DType(Enum):
    """An element type. The value is torch's name; the member's name is that of safetensors."""

    size: int
    storage: str | None
    is_float: bool  # a float that means something without a scale, and so can be cast
    is_quantised: bool

    def __new__(cls, torch_name: str, size: int = 0, storage: str | None = None) -> "DType":
        member = object.__new__(cls)
        member._value_, member.size, member.storage = torch_name, size, storage
        member.is_float = "float" in torch_name and size > 1
        member.is_quantised = "float" in torch_name and size == 1
        return member

    BOOL = "bool", 1, "BoolStorage"
    U8 = "uint8", 1, "ByteStorage"
    I8 = "int8", 1, "CharStorage"
    U16 = "uint16", 2
    I16 = "int16", 2, "ShortStorage"
    U32 = "uint32", 4
    I32 = "int32", 4, "IntStorage"
    U64 = "uint64", 8
    I64 = "int64", 8, "LongStorage"
    F16 = "float16", 2, "HalfStorage"
    BF16 = "bfloat16", 2, "BFloat16Storage"
    F32 = "float32", 4, "FloatStorage"
    F64 = "float64", 8, "DoubleStorage"
    C64 = "complex64", 8, "ComplexFloatStorage"
    F8_E4M3 = "float8_e4m3fn", 1
    F8_E5M2 = "float8_e5m2", 1
    F8_E4M3FNUZ = "float8_e4m3fnuz", 1
    F8_E5M2FNUZ = "float8_e5m2fnuz", 1
    F8_E8M0 = "float8_e8m0fnu", 1
    F4 = "float4_e2m1fn_x2", 1  # an element is a pair, as in torch

    __hash__ = object.__hash__  # Enum's own is Python code, and planning hashes a dtype for each tensor

    def __str__(self) -> str:
        return self.name.lower() if self is DType.BF16 else str(self.value).replace("float", "fp")

    @staticmethod
    def named(option: str) -> "DType":
        return {"bf16": DType.BF16, "fp16": DType.F16, "fp32": DType.F32}[option]


FP8 = (DType.F8_E4M3, DType.F8_E5M2)  # those that can be dequantised
