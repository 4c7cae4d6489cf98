"""What scripts import in case there are several GPUs. With one device, most of it is never called."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from minidl import cuda
from minidl.compat.torch_names.absent import Refusing, refusing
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


_ONE_PROCESS = (
    "it runs a PyTorch script in one process, on one device. Turn off the script's distributed mode. docs/mpi.md in "
    "minidl's manual shows how to train across processes."
)


def across_processes(module: str, **answers: Any) -> Refusing:
    return Refusing(module, _ONE_PROCESS, **answers)


distributed = across_processes(
    "torch.distributed",
    is_available=lambda: False,
    is_initialized=lambda: False,
    ReduceOp=SimpleNamespace(SUM="sum", AVG="avg", MIN="min", MAX="max"),  # in the defaults of scripts' own functions
)
sampling = SimpleNamespace(DistributedSampler=refusing("DistributedSampler", _ONE_PROCESS), get_worker_info=at_work.get)
