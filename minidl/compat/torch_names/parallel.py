"""What scripts import in case there are several GPUs. With one device, most of it is never called."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NoReturn

from minidl import cuda
from minidl.data.worker import at_work
from minidl.layers import Module
from minidl.support.nesting import map_leaves
from minidl.tensor import Tensor


class DataParallel(Module):
    """Calls `module`, on the GPU if there is one. As in PyTorch, the keys of its `state_dict` start with "module."."""

    def __init__(
        self, module: Module, device_ids: Sequence[Any] | None = None, output_device: Any = None, dim: int = 0
    ) -> None:
        self._on_gpu = cuda.is_available()
        if self._on_gpu and device_ids is not None and list(device_ids) not in ([0], ["cuda"], ["cuda:0"]):
            raise ValueError(
                f"minidl uses one GPU, not {list(device_ids)}. Leave out device_ids, and pick a GPU with "
                "CUDA_VISIBLE_DEVICES."
            )
        self.module = module.cuda() if self._on_gpu else module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._on_gpu:
            args, kwargs = map_leaves(lambda x: x.cuda() if isinstance(x, Tensor) else x, (args, kwargs))
        return self.module(*args, **kwargs)


class Refusing:
    """A module in which every name can be imported, and refuses when it is called."""

    def __init__(self, name: str, **answers: Any) -> None:
        vars(self).update(answers, _name=name)

    def __getattr__(self, name: str) -> type:
        if name.startswith("_"):
            raise AttributeError(name)
        vars(self)[name] = _refusing(f"{self._name}.{name}")
        return vars(self)[name]


def _refusing(name: str) -> type:
    """A class, so that `isinstance(model, DistributedDataParallel)` has an answer."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            f"minidl has no {name}: it runs a PyTorch script in one process, on one device. Turn off the script's "
            "distributed mode. docs/mpi.md in minidl's manual shows how to train across processes."
        )

    return type(name.rpartition(".")[2], (), {"__init__": refuse})


distributed = Refusing(
    "torch.distributed",
    is_available=lambda: False,
    is_initialized=lambda: False,
    ReduceOp=SimpleNamespace(SUM="sum", AVG="avg", MIN="min", MAX="max"),  # in the defaults of scripts' own functions
)
sampling = SimpleNamespace(DistributedSampler=_refusing("DistributedSampler"), get_worker_info=at_work.get)
