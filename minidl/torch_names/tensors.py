"""Names for kinds of tensor."""

from minidl.tensor import Tensor


class _BFloat16:
    """Scripts name it in tables of dtypes. To use it is an error, whose message shows this `repr`."""

    def __repr__(self) -> str:
        return "torch.bfloat16 (which minidl lacks: use float32 or float16)"


bfloat16 = _BFloat16()


class _AnyTensor(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Tensor)


class Variable(metaclass=_AnyTensor):
    """From before PyTorch 0.4: a new leaf with the memory of `data`."""

    def __new__(cls, data: Tensor, requires_grad: bool = False, volatile: bool = False) -> Tensor:  # type: ignore[misc]
        return data.detach().requires_grad_(requires_grad)
