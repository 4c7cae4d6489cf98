"""Files of `torch.save`: real ones where PyTorch is installed, and ones written here byte by byte."""

import argparse
import collections
import dataclasses
import datetime
import fractions
import io
import os
import pathlib
import random
import struct
import zipfile

import numpy as np
import pytest

import minidl


def pickled(value):
    if isinstance(value, bytes):
        return value
    if isinstance(value, str):
        return b"X" + struct.pack("<I", len(value)) + value.encode()
    if isinstance(value, tuple):
        return b"(" + b"".join(map(pickled, value)) + b"t"
    return b"\x8a\x08" + struct.pack("<q", value)


def tensor(shape=(2,), strides=(2,), offset=1, length=4, kind="Float"):
    storage = pickled(("storage", f"ctorch\n{kind}Storage\n".encode(), "0", "cuda:0", length)) + b"Q"
    return b"ctorch._utils\n_rebuild_tensor_v2\n" + pickled((storage, offset, shape, strides)) + b"R"


def archive(program, storage=b"", byteorder="little"):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as members:
        members.writestr("model/data.pkl", b"\x80\x02" + program + b".")
        members.writestr("model/data/0", storage or struct.pack("<4f", 1, 2, 3, 4))
        members.writestr("model/byteorder", byteorder)
    return file.getvalue()


def load(data, *args, **options):
    return minidl.load(io.BytesIO(data), *args, **options)


def test_a_view_of_a_storage_arrives_on_the_device_asked_for(device):
    for map_location in (device, {"cuda:0": device}, lambda storage, _: storage.to(device)):
        loaded = load(archive(tensor()), map_location)
        assert (loaded.device, loaded.tolist()) == (device, [2, 4])


def test_big_endian_bfloat16_becomes_float32():
    loaded = load(archive(tensor(kind="BFloat16"), bytes.fromhex("0000 3fc0 0000 c049"), "big"))
    assert (loaded.dtype, loaded.tolist()) == (minidl.float32, [1.5, -3.140625])


BAD = {
    "builtins.print": lambda: archive(b"cbuiltins\nprint\n" + pickled(("ran",)) + b"R"),
    "bare storage or class": lambda: archive(b"ccollections\nOrderedDict\n"),
    "instruction INST": lambda: archive(b"(ibuiltins\nprint\n"),
    "too large: it claims": lambda: archive(tensor((2**20, 2**20), (0, 0))),
    "too large: its data.pkl": lambda: archive(bytes(33 * 2**20)),
    "reaches past": lambda: archive(tensor(offset=2)),
    "negative": lambda: archive(tensor(strides=(-1,))),
    "has 16 bytes": lambda: archive(tensor(length=2**50)),
    "tuple as a key": lambda: archive(b"})" + b"q\0h\0\x86" * 200 + b"Ns"),
    "range stands in place": lambda: archive(b"cbuiltins\nset\ncbuiltins\nrange\n" + pickled((2**60,)) + b"R\x85R"),
    "int stands in place": lambda: archive(b"cbuiltins\nbytearray\n" + pickled((2**40,)) + b"R"),
    "too large: it claims to hold 2": lambda: archive(
        b"cbuiltins\nbytes\nq\0" + pickled(("x" * 2**22,)) + b"q\1" + b"h\0h\1R0" * 99
    ),
    "cut off": lambda: archive(tensor())[:-30],
}


@pytest.mark.parametrize(("message", "make"), BAD.items(), ids=BAD)
def test_what_is_not_plain_data_of_a_sane_size_is_refused(message, make, capsys):
    with pytest.raises(ValueError, match=message):
        load(make())
    assert capsys.readouterr().out == ""


def test_a_damaged_description_loads_or_raises_a_value_error():
    rng, refused = random.Random(0), 0
    for _ in range(300):
        program = bytearray(b"}" + pickled("w") + tensor() + b"s")
        program[rng.randrange(len(program))] = rng.randrange(256)
        try:
            load(archive(bytes(program)))
        except ValueError:
            refused += 1
    assert refused > 250


@pytest.fixture(params=[(True, 2), (True, 5), (False, 2)], ids=["zip", "protocol 5", "before 1.6"])
def saved(request):
    real = pytest.importorskip("torch")

    def save(value):
        is_zip, protocol = request.param
        real.save(value, file := io.BytesIO(), pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
        return file.getvalue()

    return save


def test_tensors_of_every_layout_and_dtype_come_back(saved):
    import torch

    x = torch.arange(-12.0, 12).view(1, 2, 3, 4) / 7
    kinds = ("half", "float", "double", "bfloat16", "int8", "uint8", "int16", "int32", "int64", "bool")
    kinds += ("uint16", "uint32", "uint64")
    tensors = {kind: (9 * x).abs().to(getattr(torch, kind)) for kind in kinds}
    tensors |= {"view": x[0, 1:, ::2].mT, "last": x.contiguous(memory_format=torch.channels_last), "tied": x}
    tensors |= {"none": x[:0], "one": x[0, 1, 1, 1], "wide": x.expand(3, 2, 3, 4), "weight": torch.nn.Parameter(x)}
    others = [None, True, -(2**70), 0.5, "é", (1, [2]), {3: 4, (5, "6"): x.shape}]
    loaded = load(saved({"tensors": tensors, "others": others}))
    assert loaded["others"] == others and list(loaded["tensors"]) == list(tensors)
    for name, theirs in tensors.items():
        ours, theirs = loaded["tensors"][name], theirs.float() if name == "bfloat16" else theirs
        np.testing.assert_array_equal(ours.detach().numpy(), theirs.detach().numpy(), strict=True)
        assert ours.requires_grad == theirs.requires_grad


def test_training_goes_on_from_pytorchs_checkpoint(saved):
    import torch

    def build(library):
        model = library.nn.Sequential(library.nn.BatchNorm1d(3), library.nn.Linear(3, 2))
        optimizer = library.optim.AdamW(model.parameters(), 0.1)
        return model, optimizer, library.optim.lr_scheduler.MultiStepLR(optimizer, [3])

    def train(library, model, optimizer, schedule):
        for _ in range(2):
            optimizer.zero_grad()
            model(library.arange(12.0).view(4, 3).sin()).exp().sum().backward()
            optimizer.step()
            schedule.step()
        return np.concatenate([p.detach().numpy().ravel() for p in model.parameters()])

    ours, theirs = build(minidl), build(torch)
    train(torch, *theirs)
    for part, state in zip(ours, load(saved([part.state_dict() for part in theirs])), strict=True):
        part.load_state_dict(state)
    np.testing.assert_allclose(train(minidl, *ours), train(torch, *theirs), atol=1e-5)


def test_all_else_is_refused_by_name(saved):
    import torch

    for name, value in {
        "torch.nn.modules.linear.Linear": torch.nn.Linear(1, 1),
        "fractions.Fraction": fractions.Fraction(1, 2),
        "numpy.ndarray": np.zeros(1, "f4,i4"),
        "Complex": torch.ones(1, dtype=torch.complex64),
        "UntypedStorage": torch.ones(1).untyped_storage(),
        "sparse": torch.ones(1).to_sparse(),
    }.items():
        with pytest.raises(ValueError, match=f"holds.*{name}.*state_dict"):
            load(saved({"value": value}))
    with pytest.raises(ValueError, match="cut off"):
        load(saved(torch.ones(9))[:-5])


def test_buffers_and_parameters_with_attributes_come_back(saved):
    import torch

    weight = torch.nn.Parameter(torch.ones(2))
    weight.no_decay = True
    loaded = load(saved([weight, torch.nn.Buffer(torch.arange(2))]))
    assert [(type(x), x.tolist()) for x in loaded] == [(minidl.nn.Parameter, [1, 1]), (minidl.Tensor, [0, 1])]


def test_a_file_without_checksums_loads():
    torch = pytest.importorskip("torch")
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(torch.arange(3), file := io.BytesIO())
    finally:
        torch.serialization.set_crc32_options(True)
    assert load(file.getvalue()).tolist() == [0, 1, 2]


def test_everyday_values_beside_the_weights_come_back(saved):
    import torch

    array = np.arange(24, dtype=">f4").reshape(2, 3, 4)
    values = [
        *(np.float64(0.5), np.float32(2), np.int64(3), np.True_, np.str_(""), {np.int64(1): 2, ((1, 2), b"3"): 4}),
        *(
            array,
            array,
            array.T,
            array.transpose(1, 0, 2),
            array[:0],
            np.array(["a", "é"]),
            np.array([[1], None], object),
        ),
        *(np.random.RandomState(0).get_state(), random.Random(0).getstate(), np.dtype("u1")),
        *(argparse.Namespace(lr=0.1, out=pathlib.Path("runs/é")), pathlib.PureWindowsPath("C:/runs")),
        *(collections.defaultdict(list, a=[1]), collections.defaultdict(int), collections.deque([1], 5)),
        *(collections.Counter("aab"), collections.OrderedDict(b=1, a=2), {1, 2}, frozenset({(1, 2)})),
        *(b"", b"\0\xff", bytearray(b"\xff"), 1j, range(3), datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC)),
    ]
    *loaded, spellings = load(
        saved([*values, [torch.device("cpu"), torch.device("cuda", 1), torch.half, torch.__version__]])
    )
    assert [repr(value) for value in loaded] == [repr(value) for value in values]
    assert spellings == ["cpu", "cuda:1", minidl.float16, str(torch.__version__)] and spellings[0].type == "cpu"


@dataclasses.dataclass
class Config:
    width: int


def test_without_weights_only_an_unknown_object_is_a_record_and_no_code_runs(saved, tmp_path):
    import torch

    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    layer = torch.nn.Linear(2, 1)
    data = saved({"config": Config(8), "trap": Trap(), "layer": layer, "dates": np.zeros(1, "M8[s]")})
    with pytest.raises(ValueError, match=r"Config.*weights_only=False"):
        load(data)
    loaded = load(data, weights_only=False)
    assert vars(loaded["config"]) == {"width": 8} and not (tmp_path / "ran").exists()
    assert loaded["layer"]._parameters["weight"].tolist() == layer.weight.tolist()
    with pytest.raises(AttributeError, match=r"Linear has only its saved data.*state_dict"):
        loaded["layer"].eval()
    with pytest.raises(TypeError, match="cannot be compared"):
        assert loaded["config"] == Config(8)
