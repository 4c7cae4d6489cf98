"""`minidl run` and `as_torch`: scripts get minidl under PyTorch's names."""

import importlib
import re
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest

import minidl
from minidl.backend import seam
from minidl.cli import main
from minidl.compat.torch_names.table import HOMES

SAMPLE = Path(minidl.__file__).parent / "data" / "fashion-mnist-sample"

NETWORK = """
from torch import nn

def make():
    return nn.Sequential(nn.Flatten(), nn.Linear(196, 32), nn.BatchNorm1d(32), nn.ReLU(True), nn.Linear(32, 10))
"""
TRAINING = """
import sys
import torch
import torch.backends.cudnn as cudnn
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data.sampler import SubsetRandomSampler
from torchvision import datasets, transforms, utils
import network

if __name__ == "__main__":
    torch.manual_seed(0)
    cudnn.benchmark = True
    device = torch.device("mps" if torch.backends.mps.is_available() else "cpu")
    steps = [transforms.Resize(14), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    clothes = datasets.FashionMNIST(sys.argv[1], transform=transforms.Compose(steps))
    loader = torch.utils.data.DataLoader(
        clothes, 50, sampler=SubsetRandomSampler(range(1500)), num_workers=2, pin_memory=True
    )
    model = network.make().to(device)
    optimizer, scaler = torch.optim.Adam(model.parameters(), 0.01), torch.amp.GradScaler(device.type)
    right = []
    for images, labels in loader:
        optimizer.zero_grad()
        scores = model(images.to(device, non_blocking=True))
        scaler.scale(torch.nn.functional.cross_entropy(scores, labels)).backward()
        scaler.step(optimizer)
        scaler.update()
        right.append((scores.argmax(1) == labels).type(torch.FloatTensor).mean().item())
    utils.save_image(images, "last.png")
    print(type(scores).__module__.split(".")[0], dist.is_initialized(), sum(right[-10:]) / 10)
"""


def test_a_script_and_the_module_beside_it_train_on_minidl(tmp_path):
    (raw := tmp_path / "data/FashionMNIST/raw").mkdir(parents=True)
    for file in SAMPLE.glob("train*"):
        (raw / file.name).write_bytes(file.read_bytes())
    (folder := tmp_path / "my code").mkdir()
    (folder / "network.py").write_text(NETWORK)
    (folder / "main.py").write_text(TRAINING)
    command = [sys.executable, "-m", "minidl", "run", "my code/main.py", "data"]
    library, is_distributed, accuracy = subprocess.check_output(command, cwd=tmp_path, text=True).split()
    assert (library, is_distributed) == ("minidl", "False") and float(accuracy) > 0.65
    assert (tmp_path / "last.png").stat().st_size > 1000


@pytest.fixture
def run(tmp_path, without_torch, capsys):
    def run(code, *arguments):
        (tmp_path / "script.py").write_text(code)
        return main(["run", str(tmp_path / "script.py"), *arguments]), *capsys.readouterr()

    return run


@pytest.mark.parametrize("arguments", [[], ["--help", "--traceback", "--version", "a b"], ["--", "-x"]])
def test_all_after_the_script_goes_to_the_script(run, arguments):
    assert run("import sys; print(sys.argv[1:])", *arguments) == (0, f"{arguments}\n", "")


def test_a_scripts_exit_status_is_passed_on(run):
    with pytest.raises(SystemExit, match="3"):
        run("raise SystemExit(3)")


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("import torch; torch.fft", "no torch.fft.*docs/pytorch.md"),
        ("import torch; torch.onnx.export", "no torch.onnx.export.*docs/pytorch.md"),
        ("import torch; torch.data", "no torch.data"),
        ("import torch.sparse", "no torch.sparse.*docs/pytorch.md"),
        ("from torch.nn import Fold", "no torch.nn.Fold.*docs/pytorch.md"),
        ("from torchvision import models; models.vgg16()", "no torchvision.models.vgg16.*docs/pytorch.md"),
        ("import torch; torch.ones(1).to_sparse()", "to_sparse.*docs/pytorch.md"),
        ("import torch; torch.nn.Linear(1, 1, colour=1)", "colour.*docs/pytorch.md"),
        ("import torch; torch.ones(1).to(torch.bfloat16)", "bfloat16.*minidl lacks"),
        ("import torch; torch.distributed.init_process_group('nccl')", "init_process_group.*one process"),
        ("import torch; torch.utils.data.DistributedSampler([])", "DistributedSampler.*one process"),
        ("import torch; torch.device('cuda', 1)", "CUDA_VISIBLE_DEVICES"),
        ("import torch; torch.set_rng_state(torch.zeros(5056, dtype=torch.uint8))", "not minidl's"),
        ("1 +", "SyntaxError"),
    ],
)
def test_an_error_shows_its_line_of_the_script_and_its_cause(run, code, message):
    status, _, errors = run(code)
    assert status == 1 and re.search(f'script.py", line 1.*{message}', errors, re.DOTALL) and "runpy" not in errors


@pytest.mark.parametrize(("words", "message"), [([], "name the"), (["no.py"], "no script"), (["a.ipynb"], "as_torch")])
def test_what_is_no_script_is_explained(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("a.ipynb").write_text("{}")
    assert main(["run", *words]) == 1 and message in capsys.readouterr().err


def test_as_torch_refuses_to_mix_with_the_real_one(without_torch):
    sys.modules["torch"] = types.ModuleType("torch")
    with pytest.raises(RuntimeError, match="restart the kernel"):
        minidl.as_torch()


def test_every_module_imports_and_gives_minidls_own_objects(torch):
    minidl.as_torch()  # as when a notebook's cell runs again
    for name in HOMES.keys() - {"torch.utils.tensorboard"}:
        exec(f"from {name} import *", names := {})
        assert importlib.import_module(name).__name__ == name
    exec("from torch.nn.modules.batchnorm import _BatchNorm; from torch.nn import *", names)
    assert isinstance(names["BatchNorm2d"](2), names["_BatchNorm"]) and names["functional"] is torch.nn.functional
    assert torch.Tensor == minidl.Tensor and not hasattr(minidl.nn, "DataParallel")
    assert isinstance(torch.device("cpu"), torch.device)


def test_the_old_tensor_types_make_convert_and_tell_tensors(torch, device):
    kinds = torch.cuda if device == "cuda" else torch
    x = torch.autograd.Variable(kinds.FloatTensor([[1, 2]]), requires_grad=True)
    assert x.requires_grad and x.device == device and isinstance(x, kinds.FloatTensor) and not x.is_xpu
    assert not isinstance(x, kinds.LongTensor) and kinds.LongTensor(2, 3).tolist() == [[0] * 3] * 2
    assert x.type(torch.ByteTensor).numpy().tobytes() == b"\1\2" and x.type(torch.int64).device == device
    assert x.long().type() == ("torch.cuda.LongTensor" if device == "cuda" else "torch.LongTensor")
    assert isinstance(torch.ones(1).long().type(x.type()), kinds.FloatTensor)


def test_torch_tensor_converts_an_array_and_still_stands_for_every_tensor(torch):
    assert (torch.Tensor(np.array([200], np.uint8)) * 2).tolist() == [400]
    for dtype, after in ((np.float64, 0), (np.float32, 1)):  # PyTorch shares memory only if nothing is converted
        x = torch.Tensor(array := np.zeros(1, dtype))
        x += 1
        assert (type(x), x.dtype, array[0]) == (minidl.Tensor, minidl.float32, after)
    assert minidl.Tensor(array := np.zeros(1, np.uint8)).array is array
    assert [torch.Tensor(*sizes).shape for sizes in [(), (2, 3), (np.int64(2),), (x.shape,)]] == [
        (0,),
        (2, 3),
        (2,),
        (1,),
    ]

    class Own(torch.Tensor):
        pass

    assert isinstance(torch.nn.Parameter(x), torch.Tensor | None) and not isinstance(array, torch.Tensor)
    assert isinstance(Own([1]), Own) and not isinstance(x, Own) and type(x) in {torch.Tensor}
    torch.Tensor.doubled = lambda self: torch.Tensor.mul(self, 2)
    assert x.doubled().item() == 2


def test_the_random_state_can_be_saved_and_restored(torch, tmp_path):
    torch.save(torch.get_rng_state(), tmp_path / "state")
    first = torch.rand(3)
    torch.set_rng_state(torch.load(tmp_path / "state"))
    assert torch.rand(3).equal(first)


def test_on_a_gpu_the_boilerplate_takes_effect(torch, cuda_device):
    assert (torch.accelerator.current_accelerator(), torch.cuda.device_count()) == ("cuda", 1)
    model = torch.nn.Linear(2, 3)
    model, block = torch.nn.DataParallel(model), torch.cuda.amp.autocast()
    for _ in range(2):
        with block:
            assert isinstance(model(torch.ones(1, 2)), torch.cuda.HalfTensor)
    with pytest.warns(match="bfloat16"), torch.autocast("cuda", torch.bfloat16):
        assert isinstance(model(torch.ones(1, 2)), torch.cuda.FloatTensor)
    assert list(model.state_dict()) == ["module.weight", "module.bias"]
    assert torch.cuda.amp.GradScaler(8.0).scale(torch.ones((), device="cuda")).item() == 8
    with pytest.raises(ValueError, match="one GPU"):
        torch.nn.DataParallel(model.module, [0, 1])
    with pytest.warns(match="rounding"):
        torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.deterministic = False
    for allowed in (not minidl.cuda.is_tf32_allowed(), minidl.cuda.is_tf32_allowed()):
        torch.backends.cudnn.allow_tf32 = allowed
        assert minidl.cuda.is_tf32_allowed() == torch.backends.cudnn.allow_tf32 == allowed


def test_without_a_gpu_its_scaler_is_off(torch, monkeypatch):
    monkeypatch.setattr(minidl.cuda, "is_available", lambda: False)
    assert torch.amp.GradScaler().scale(torch.ones(())).item() == 1


def test_the_tensorboard_writer_takes_tensors(tmp_path):
    events = pytest.importorskip("tensorboardX.proto.event_pb2")
    from minidl.utils.tensorboard import SummaryWriter

    weights = minidl.arange(4.0, requires_grad=True)
    with SummaryWriter(log_dir=str(tmp_path)) as writer:
        writer.add_scalar("loss", weights.sum(), 7)
        writer.add_histogram("weights", values=weights)
        writer.add_image("image", minidl.ones(3, 4, 5))
    data, values = next(tmp_path.iterdir()).read_bytes(), []
    while data:  # a record is its length, a checksum, an event and a checksum
        end = 12 + int.from_bytes(data[:8], "little")
        values += events.Event.FromString(data[12:end]).summary.value
        data = data[end + 4 :]
    assert (values[0].simple_value, values[1].histo.sum_squares, values[2].image.width) == (6, 14, 5)


def test_without_tensorboardx_the_import_says_what_to_install(torch, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    monkeypatch.delitem(sys.modules, "minidl.utils.tensorboard", raising=False)
    with pytest.raises(ImportError, match="pip install tensorboardX"):
        importlib.import_module("torch.utils.tensorboard")


@pytest.mark.skipif(bool(seam.why_not_fast("cpu")), reason="needs the compiler")
@pytest.mark.parametrize(("options", "node"), [([], "linear"), (["--compile"], "fused")])
def test_the_outermost_modules_may_be_compiled(options, node, tmp_path):
    model = "nn.Sequential(nn.Linear(80, 80), nn.Tanh(), nn.Linear(80, 2))"
    script = f"import torch\nfrom torch import nn\nprint({model}(torch.ones(3, 80)).grad_fn.name)"
    (tmp_path / "main.py").write_text(script)
    command = [sys.executable, "-m", "minidl", "run", *options, "main.py"]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout == f"{node}\n"
