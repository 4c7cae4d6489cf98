"""PyTorch's modules, each with the homes of its names: modules of minidl, or plain objects. The first home wins."""

from contextlib import nullcontext
from types import SimpleNamespace as Names
from typing import Any

import numpy as np

from minidl.backend.random import manual_seed
from minidl.compat.torch_names import amp, devices, parallel, saving, tensors, weight_norms
from minidl.optim.lr_scheduler import LRScheduler

_VERSION = "+minidl"  # after the release whose names and behaviour minidl follows
_RANDOM = Names(manual_seed=manual_seed, get_rng_state=devices.get_rng_state, set_rng_state=devices.set_rng_state)
_FILES = Names(save=saving.save, load=saving.load)
_WEIGHT_NORMS = Names(
    weight_norm=weight_norms.weight_norm,
    spectral_norm=weight_norms.spectral_norm,
    remove_weight_norm=weight_norms.remove_norm,
    remove_spectral_norm=weight_norms.remove_norm,
)

HOMES: dict[str, list[Any]] = {
    "torch": [
        Names(
            __version__=f"2.13.0{_VERSION}",
            autocast=amp.autocast,
            GradScaler=amp.GradScaler,
            device=devices.device,
            dtype=np.dtype,
            Generator=devices.Generator,
            initial_seed=devices.initial_seed,
            set_float32_matmul_precision=devices.hint,
            use_deterministic_algorithms=devices.use_deterministic_algorithms,
            bfloat16=tensors.bfloat16,
            Tensor=tensors.TorchTensor,
        ),
        _FILES,
        _RANDOM,
        tensors.types_on("cpu"),
        "minidl",
    ],
    "torch.accelerator": [devices.gpu],
    "torch.amp": [Names(autocast=amp.autocast, GradScaler=amp.GradScaler)],
    "torch.autograd": [Names(Variable=tensors.Variable), "minidl.autograd"],
    "torch.autograd.functional": ["minidl.autograd.functional"],
    "torch.backends": [],
    "torch.backends.cuda": [Names(matmul=Names(allow_tf32=False))],
    "torch.backends.cudnn": [devices.Cudnn()],
    "torch.backends.mps": [devices.absent],
    "torch.cuda": [devices.gpu, tensors.types_on("cuda"), "minidl.cuda"],
    "torch.cuda.amp": [Names(autocast=amp.cuda_autocast, GradScaler=amp.cuda_scaler)],
    "torch.distributed": [parallel.distributed],
    "torch.linalg": ["minidl.linalg"],
    "torch.mps": [devices.absent],
    "torch.multiprocessing": [parallel.Refusing("torch.multiprocessing")],
    "torch.nn": [Names(DataParallel=parallel.DataParallel), "minidl.layers"],
    "torch.nn.functional": ["minidl.layers.functional"],
    "torch.nn.init": ["minidl.layers.init"],
    "torch.nn.modules": ["minidl.layers"],
    "torch.nn.modules.batchnorm": ["minidl.layers", "minidl.layers.norm.batch"],
    "torch.nn.modules.instancenorm": ["minidl.layers", "minidl.layers.norm.instance"],
    "torch.nn.modules.module": ["minidl.layers"],
    "torch.nn.modules.normalization": ["minidl.layers"],
    "torch.nn.parallel": [Names(DataParallel=parallel.DataParallel), parallel.Refusing("torch.nn.parallel")],
    "torch.nn.parameter": ["minidl.layers.parameter"],
    "torch.nn.utils": [_WEIGHT_NORMS, "minidl.layers.utils"],
    "torch.nn.utils.parametrizations": ["minidl.layers.utils.parametrizations"],
    "torch.optim": ["minidl.optim"],
    "torch.optim.lr_scheduler": [Names(_LRScheduler=LRScheduler), "minidl.optim.lr_scheduler"],
    "torch.optim.optimizer": ["minidl.optim"],
    "torch.random": [_RANDOM],
    "torch.serialization": [_FILES, Names(add_safe_globals=devices.hint, safe_globals=nullcontext)],
    "torch.utils": [],
    "torch.utils.checkpoint": ["minidl.utils.checkpoint"],
    "torch.utils.data": [parallel.sampling, "minidl.data"],
    "torch.utils.data.dataloader": ["minidl.data"],
    "torch.utils.data.dataset": ["minidl.data"],
    "torch.utils.data.distributed": [parallel.sampling],
    "torch.utils.data.sampler": ["minidl.data"],
    "torch.utils.tensorboard": ["minidl.utils.tensorboard"],
    "torch.version": [Names(cuda=None)],
    "torch.xpu": [devices.absent],
    "torchvision": [Names(__version__=f"0.28.0{_VERSION}")],
    "torchvision.datasets": ["minidl.vision.datasets"],
    "torchvision.transforms": ["minidl.vision.transforms"],
    "torchvision.transforms.functional": ["minidl.vision.transforms.functional"],
    "torchvision.transforms.v2": ["minidl.vision.transforms"],
    "torchvision.transforms.v2.functional": ["minidl.vision.transforms.functional"],
    "torchvision.utils": ["minidl.vision.utils"],
    # These are often imported and then not used.
    "torch.onnx": [],
    "torch.utils.model_zoo": [],
    "torchvision.models": [],
}
