"""Recurrent layers, as plain loops over their cells. Backpropagation through time is then the ordinary pass."""

from collections.abc import Sequence
from typing import Any

from minidl.layers import init
from minidl.layers.dropout import dropout
from minidl.layers.linear import linear
from minidl.layers.module import Module
from minidl.layers.parameter import Parameter
from minidl.layers.utils.rnn import PackedSequence
from minidl.ops.creation import empty
from minidl.ops.shapes import cat, stack
from minidl.tensor import Tensor
from minidl.tensor.core import require_tensor

State = tuple[Tensor, ...]  # (h,), or (h, c) in an LSTM


class _Recurrent(Module):
    """A cell has `_gates` blocks of rows in each weight, and a `_step` from W x + b and U h + b' to its state."""

    _gates, _state_count = 1, 1
    hidden_size: int
    bias: bool

    def _step(self, from_x: Tensor, from_h: Tensor, state: State) -> State:
        raise NotImplementedError

    def _add_parameters(self, suffix: str, inputs: int, device: Any, dtype: Any) -> None:
        if self.hidden_size < 1:
            raise ValueError(f"hidden_size must be at least 1, got {self.hidden_size}")
        columns = {"weight_ih": [inputs], "weight_hh": [self.hidden_size], "bias_ih": [], "bias_hh": []}
        for name, shape in columns.items():
            tensor = empty(self._gates * self.hidden_size, *shape, device=device, dtype=dtype)
            setattr(self, name + suffix, Parameter(tensor) if shape or self.bias else None)

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            init.uniform_(parameter, -(self.hidden_size**-0.5), self.hidden_size**-0.5)

    def _affine(self, x: Tensor, suffix: str) -> Tensor:
        return linear(x, getattr(self, f"weight_{suffix}"), getattr(self, f"bias_{suffix}"))

    def _start(self, given: Any, x: Tensor, *lengths: int) -> State:
        shape = (*lengths, self.hidden_size)
        if given is None:
            return (x.new_zeros(shape),) * self._state_count
        state = (given,) if isinstance(given, Tensor) else tuple(given)
        if (shapes := [getattr(each, "shape", None) for each in state]) != [shape] * self._state_count:
            wanted = "a tensor" if self._state_count == 1 else "a pair (h, c), each"
            raise ValueError(f"for this input, the state must be {wanted} of shape {shape}, but got {shapes}")
        return state


class _Plain(_Recurrent):
    nonlinearity = "tanh"

    def _choose(self, nonlinearity: str) -> None:
        if nonlinearity not in ("tanh", "relu"):
            raise ValueError(f'nonlinearity must be "tanh" or "relu", not {nonlinearity!r}')
        self.nonlinearity = nonlinearity

    def _step(self, from_x: Tensor, from_h: Tensor, state: State) -> State:
        return (getattr(from_x + from_h, self.nonlinearity)(),)


class _Gated(_Recurrent):
    _gates = 3

    def _step(self, from_x: Tensor, from_h: Tensor, state: State) -> State:
        (reset_x, update_x, new_x), (reset_h, update_h, new_h) = from_x.chunk(3, -1), from_h.chunk(3, -1)
        new = (new_x + (reset_x + reset_h).sigmoid() * new_h).tanh()
        return (new + (update_x + update_h).sigmoid() * (state[0] - new),)


class _WithMemory(_Recurrent):
    _gates, _state_count = 4, 2

    def _step(self, from_x: Tensor, from_h: Tensor, state: State) -> State:
        admit, forget, new, emit = (from_x + from_h).chunk(4, -1)
        c = forget.sigmoid() * state[1] + admit.sigmoid() * new.tanh()
        return emit.sigmoid() * c.tanh(), c


class _Cell(_Recurrent):
    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, device: str | None = None, dtype: Any = None
    ) -> None:
        self.input_size, self.hidden_size, self.bias = input_size, hidden_size, bias
        self._add_parameters("", input_size, device, dtype)
        self.reset_parameters()

    def forward(self, input: Tensor, hx: Any = None) -> Any:
        from_x, state = self._affine(input, "ih"), self._start(hx, input, *input.shape[:-1])
        state = self._step(from_x, self._affine(state[0], "hh"), state)
        return state if len(state) > 1 else state[0]


class RNNBase(_Recurrent):
    """(T, N, input_size) -> the last layer's h at each step (T, N, D hidden_size), and the state at the end.

    D is 2 if `bidirectional`, and otherwise 1. A state is (D num_layers, N, hidden_size), even with `batch_first`. The
    input may also lack the axis N, or be a PackedSequence. `dropout` acts between the layers.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        if num_layers < 1 or not 0 <= dropout <= 1:
            raise ValueError(f"num_layers must be at least 1, and dropout from 0 to 1: got {num_layers} and {dropout}")
        self.input_size, self.hidden_size, self.num_layers, self.bias = input_size, hidden_size, num_layers, bias
        self.batch_first, self.dropout, self.bidirectional = batch_first, dropout, bidirectional
        self._directions = ("", "_reverse") if bidirectional else ("",)
        for layer in range(num_layers):
            for direction in self._directions:
                inputs = hidden_size * len(self._directions) if layer else input_size
                self._add_parameters(f"_l{layer}{direction}", inputs, device, dtype)
        self.reset_parameters()

    def flatten_parameters(self) -> None:
        """A hint about speed, which changes nothing."""

    def forward(self, input: Any, hx: Any = None) -> tuple[Any, Any]:
        count = self.num_layers * len(self._directions)
        y: Any
        if isinstance(input, PackedSequence):
            rows, sizes, order, back = input.data, input.batch_sizes.tolist(), *input[2:]
            start = self._start(hx, rows, count, sizes[0])
            rows, end = self._run(rows, sizes, start if order is None else tuple(each[:, order] for each in start))
            y, end = input._replace(data=rows), end if back is None else tuple(each[:, back] for each in end)
        else:
            require_tensor(input, type(self).__name__)
            is_swapped = self.batch_first and input.ndim == 3
            x = input.transpose(0, 1) if is_swapped else input
            if x.ndim not in (2, 3) or not len(x):
                raise ValueError(f"a recurrent layer takes (T, N, features) or (T, features), not shape {input.shape}")
            start = self._start(hx, x, count, *x.shape[1:-1])
            with_batch = tuple(each if x.ndim == 3 else each[:, None] for each in start)
            rows, end = self._run(x.flatten(0, -2), [with_batch[0].shape[1]] * len(x), with_batch)
            y, end = rows.unflatten(0, x.shape[:-1]), tuple(each.view_as(start[0]) for each in end)
            y = y.transpose(0, 1) if is_swapped else y
        return y, end if len(end) > 1 else end[0]

    def _run(self, rows: Tensor, sizes: list[int], start: State) -> tuple[Tensor, State]:
        """`rows` holds one step after another, and step t has sizes[t] rows."""
        ends: list[State] = []
        for layer in range(self.num_layers):
            x, outputs = dropout(rows, self.dropout, self.training) if layer else rows, []
            for direction in self._directions:
                suffix, sense = f"_l{layer}{direction}", -1 if direction else 1
                state, hidden = tuple(each[len(ends)] for each in start), []
                for from_x in _cut(self._affine(x, f"ih{suffix}"), sizes)[::sense]:
                    n = len(from_x)  # the sequences after these are too short for this step, and keep their state
                    active = tuple(each[:n] for each in state) if n < sizes[0] else state
                    new = self._step(from_x, self._affine(active[0], f"hh{suffix}"), active)
                    state = tuple(cat([a, b[n:]]) for a, b in zip(new, state, strict=True)) if n < sizes[0] else new
                    hidden.append(new[0])
                outputs.append(cat(hidden[::sense]))
                ends.append(state)
            rows = cat(outputs, 1)
        return rows, tuple(map(stack, zip(*ends, strict=True)))


def _cut(rows: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    """By halves, since a slice's gradient is as large as what it was cut from. T slices of the whole would cost T²."""
    if len(sizes) == 1:
        return [rows]
    first, second = sizes[: len(sizes) // 2], sizes[len(sizes) // 2 :]
    return _cut(rows[: sum(first)], first) + _cut(rows[sum(first) :], second)


class RNNCell(_Plain, _Cell):
    """h' = tanh(W x + b + U h + b'), or with relu: (N, input_size) and (N, hidden_size) -> (N, hidden_size)."""

    def __init__(self, input_size: int, hidden_size: int, bias: bool = True, nonlinearity: str = "tanh", **place: Any):
        self._choose(nonlinearity)
        super().__init__(input_size, hidden_size, bias, **place)


class GRUCell(_Gated, _Cell):
    """h' = (1 - z) n + z h, where n = tanh(W x + b + r (U h + b')), and r and z are gates (arXiv:1406.1078)."""


class LSTMCell(_WithMemory, _Cell):
    """c' = f c + i tanh(W x + b + U h + b') and h' = o tanh(c'), where f, i and o are gates. The state is (h, c)."""


class RNN(_Plain, RNNBase):
    """`RNNCell` along a sequence. `RNNBase` has the shapes and the other options."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        *args: Any,
        **rest: Any,
    ) -> None:
        self._choose(nonlinearity)
        super().__init__(input_size, hidden_size, num_layers, *args, **rest)


class GRU(_Gated, RNNBase):
    """`GRUCell` along a sequence. `RNNBase` has the shapes."""


class LSTM(_WithMemory, RNNBase):
    """`LSTMCell` along a sequence. `RNNBase` has the shapes, and the state is a pair (h, c)."""
