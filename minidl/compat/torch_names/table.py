"""PyTorch's modules, each with the homes of its names: modules of minidl, or plain objects. The first home wins."""

from contextlib import nullcontext
from types import SimpleNamespace as Names
from typing import Any

import numpy as np

from minidl.backend.random import manual_seed
from minidl.compat.torch_names import (
    amp,
    devices,
    distributions,
    jit,
    parallel,
    rarer,
    saving,
    spellings,
    tensors,
    weight_norms,
)
from minidl.compat.torch_names.absent import NO_COMPILED_CODE, Refusing, lacking
from minidl.layers.norm.batch import FrozenBatchNorm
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
_LAYERS = [
    "minidl.layers",
    rarer.layers,
    lacking("Conv3d ConvTranspose1d ConvTranspose3d"),
]  # for isinstance
_FILES_OF_LAYERS = "activation container conv dropout linear loss module normalization pooling"
_DATA_PARALLEL = Names(DataParallel=parallel.DataParallel)
_FOR_SEVERAL_DEVICES = [
    *(f"torch.nn.parallel{part}" for part in ("", "._functions", ".data_parallel", ".distributed", ".scatter_gather")),
    *("torch.cuda.comm", "torch.distributed.nn", "torch.multiprocessing", "torch.nn.modules._functions"),
]
_CASTING = Names(custom_fwd=amp.custom_fwd, custom_bwd=jit.unchanged)

HOMES: dict[str, list[Any]] = {
    "torch": [
        Names(
            __version__=f"2.13.0{_VERSION}",
            autocast=amp.autocast,
            GradScaler=amp.GradScaler,
            device=devices.device,
            dtype=np.dtype,
            int8=np.dtype("int8"),
            int16=np.dtype("int16"),
            short=np.dtype("int16"),
            iinfo=np.iinfo,
            Generator=devices.Generator,
            initial_seed=devices.initial_seed,
            set_float32_matmul_precision=devices.hint,
            use_deterministic_algorithms=devices.use_deterministic_algorithms,
            set_deterministic=devices.use_deterministic_algorithms,
            bfloat16=tensors.bfloat16,
            Tensor=tensors.TorchTensor,
        ),
        spellings.functions,
        rarer.functions,
        _FILES,
        _RANDOM,
        tensors.types_on("cpu"),
        "minidl",
    ],
    "torch.accelerator": [devices.gpu],
    "torch.amp": [Names(autocast=amp.autocast, GradScaler=amp.GradScaler), _CASTING],
    "torch.autograd": [Names(Variable=tensors.Variable), "minidl.autograd"],
    "torch.autograd.function": [Names(once_differentiable=spellings.once_differentiable), "minidl.autograd"],
    "torch.autograd.functional": [Names(vjp=rarer.vjp), "minidl.autograd.functional"],
    "torch.autograd.profiler": ["minidl.compat.torch_names.profiler"],
    "torch.backends": [],
    "torch.backends.cuda": [Names(matmul=Names(allow_tf32=False))],
    "torch.backends.cudnn": [devices.Cudnn()],
    "torch.backends.mps": [devices.absent],
    "torch.compiler": [jit.compiler],
    "torch.cuda": [devices.gpu, tensors.types_on("cuda"), "minidl.cuda"],
    "torch.cuda.amp": [Names(autocast=amp.cuda_autocast, GradScaler=amp.cuda_scaler), _CASTING],
    "torch.distributed": [parallel.distributed],
    "torch.distributions": [distributions],
    **{f"torch.distributions.{name.lower()}": [distributions] for name in distributions.__all__},
    "torch.func": ["minidl.func"],
    "torch.functional": ["minidl"],
    "torch.fx": [jit.fx],
    "torch.jit": [jit.jit],
    "torch.jit.annotations": ["typing"],
    "torch.linalg": ["minidl.linalg", Names(det=rarer.det)],
    "torch.mps": [devices.absent],
    "torch.nn": [_DATA_PARALLEL, *_LAYERS],
    "torch.nn.functional": ["minidl.layers.functional", rarer.functional],
    "torch.nn.init": [Names(_calculate_fan_in_and_fan_out=spellings.fans), "minidl.layers.init"],
    "torch.nn.modules": _LAYERS,
    **{f"torch.nn.modules.{name}": _LAYERS for name in _FILES_OF_LAYERS.split()},
    "torch.nn.modules.batchnorm": ["minidl.layers", "minidl.layers.norm.batch"],
    "torch.nn.modules.instancenorm": ["minidl.layers", "minidl.layers.norm.instance"],
    "torch.nn.modules.utils": [spellings.tuples],
    **{name: [_DATA_PARALLEL, parallel.across_processes(name)] for name in _FOR_SEVERAL_DEVICES},
    "torch.nn.parameter": ["minidl.layers.parameter"],
    "torch.nn.utils": [_WEIGHT_NORMS, "minidl.layers.utils"],
    "torch.nn.utils.parametrizations": ["minidl.layers.utils.parametrizations"],
    "torch.nn.utils.rnn": ["minidl.layers.utils.rnn"],
    "torch.optim": ["minidl.optim"],
    "torch.optim.lr_scheduler": [Names(_LRScheduler=LRScheduler), "minidl.optim.lr_scheduler"],
    "torch.optim.optimizer": ["minidl.optim"],
    "torch.random": [_RANDOM],
    "torch.serialization": [_FILES, Names(add_safe_globals=devices.hint, safe_globals=nullcontext)],
    "torch.utils": [],
    "torch.utils.checkpoint": ["minidl.utils.checkpoint"],
    "torch.utils.data": [parallel.sampling, "minidl.data", lacking("IterableDataset")],
    "torch.utils.data.dataloader": ["minidl.data"],
    "torch.utils.data.dataset": ["minidl.data"],
    "torch.utils.data.distributed": [parallel.sampling],
    "torch.utils.data.sampler": ["minidl.data"],
    "torch.utils.tensorboard": ["minidl.utils.tensorboard"],
    "torch.utils.tensorboard.writer": ["minidl.utils.tensorboard"],
    "torch.version": [Names(cuda=None)],
    "torch.xpu": [devices.absent],
    "torchvision": [Names(__version__=f"0.28.0{_VERSION}")],
    "torchvision.datasets": ["minidl.vision.datasets", lacking("KMNIST QMNIST ImageNet INaturalist Places365 SVHN")],
    "torchvision.ops": [Names(FrozenBatchNorm2d=FrozenBatchNorm)],
    "torchvision.ops.misc": [Names(FrozenBatchNorm2d=FrozenBatchNorm)],
    "torchvision.transforms": ["minidl.vision.transforms"],
    "torchvision.transforms.functional": ["minidl.vision.transforms.functional"],
    "torchvision.transforms.v2": ["minidl.vision.transforms"],
    "torchvision.transforms.v2.functional": ["minidl.vision.transforms.functional"],
    "torchvision.utils": ["minidl.vision.utils"],
    "safetensors.torch": [saving.safetensors_files],  # the real one calls PyTorch's C code
    # These are often imported and then not used.
    "torch.hub": [Refusing("torch.hub")],
    "torch.nn.utils.fusion": [Refusing("torch.nn.utils.fusion")],
    "torch.onnx": [Names(is_in_onnx_export=jit.never)],
    "torch.utils.cpp_extension": [Refusing("torch.utils.cpp_extension", NO_COMPILED_CODE)],
    "torch.utils.model_zoo": [],
    "torchvision.io": [Refusing("torchvision.io")],
    "torchvision.models": [],
    "torchvision.models.feature_extraction": [Refusing("torchvision.models.feature_extraction")],
}
