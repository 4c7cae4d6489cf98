import sys

import pytest

import minidl
from minidl import nn
from minidl.layers.norm import registry
from minidl.support.specs import parse_spec

USER_FILE = """
from minidl import nn

class Scale(nn.Module):
    def __init__(self, shape, k=1):
        self.shape, self.k = shape, k

    def forward(self, x):
        return self.k * x

def not_a_layer(shape):
    return 3
"""


@pytest.fixture(autouse=True)
def private_registry(monkeypatch):
    monkeypatch.setattr(registry, "_builders", dict(registry._builders))
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def user_file(tmp_path):
    path = tmp_path / "my norms.py"
    path.write_text(USER_FILE, encoding="utf-8-sig", newline="\r\n")
    return path


def test_the_names_and_their_flags():
    names = (
        "batch activation layer group instance rms lrn renorm ghost frn evonorm-b0 evonorm-s0 dyt switchable sync none"
    )
    norms = {name: nn.make_norm(name, (8,)) for name in nn.norm_names()[:16]}
    assert " ".join(norms) == names

    def flagged(flag):
        return [name for name, norm in norms.items() if getattr(norm, flag, False)]

    assert flagged("includes_activation") == ["frn", "evonorm-b0", "evonorm-s0"]
    assert flagged("stops_gradient") == ["renorm"]


@pytest.mark.parametrize(
    ("text", "spec"),
    [
        ("evonorm-s0", (None, "evonorm-s0", {})),
        (" group: groups = 8, eps=1e-3, ", (None, "group", {"groups": 8, "eps": 1e-3})),
        ("x:a=false,b=None,c=(1, 2),d=max", (None, "x", {"a": False, "b": None, "c": (1, 2), "d": "max"})),
        ("dir/f.py:Mine", ("dir/f.py", "Mine", {})),
        (r"C:\my.python\f.py:Mine:k=2", (r"C:\my.python\f.py", "Mine", {"k": 2})),
        ("D:/f.PY:Mine:helper=g.py", ("D:/f.PY", "Mine", {"helper": "g.py"})),
    ],
)
def test_text_forms(text, spec):
    assert parse_spec(text) == spec


def test_options_come_from_text_and_keywords():
    norm = nn.make_norm("group:groups=2,eps=0.5", (8, 3, 3), groups=4)
    assert (norm.num_groups, norm.eps) == (4, 0.5)


@pytest.mark.parametrize(
    ("shape", "groups"), [((512, 4, 4), 32), ((32, 9, 9), 8), ((256,), 16), ((37, 5, 5), 1), ((3, 5, 5), 1)]
)
def test_default_groups(shape, groups):
    assert nn.make_norm("group", shape).num_groups == nn.make_norm("evonorm-s0", shape).num_groups == groups


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        ("Batch", ValueError, "Did you mean 'batch'.*Choose from batch, activation"),
        ("group:grups=2", TypeError, "no option 'grups'; its options are groups, eps, affine"),
        ("ghost:size=2", TypeError, "no option 'size'; its options are .*ghost_size"),
        ("none:eps=1", TypeError, "takes none"),
        ("group:8", ValueError, "key=value"),
        ("group:groups=2,groups=4", ValueError, "each key once"),
        ("group:groups=3", ValueError, r"choose one of \[1, 2, 4, 8\]"),
        ("group:groups=2.0", ValueError, "whole number"),
        ("batch:eps=small", ValueError, "eps must be a number"),
        ("batch:momentum=9", ValueError, "from 0 to 1"),
        ("batch:affine=no", ValueError, "True or False"),
        ("ghost:ghost_size=0", ValueError, "at least 1"),
        ("absent.py:Mine", FileNotFoundError, r"no file .*absent\.py"),
        ("absent.py", ValueError, r"absent\.py:ClassName"),
    ],
)
def test_mistakes_are_named(text, error, message):
    with pytest.raises(error, match=message):
        nn.make_norm(text, (8, 3, 3))


def test_the_shape_of_a_batch_is_refused():
    with pytest.raises(ValueError, match="without the batch axis"):
        nn.make_norm("batch", (16, 8, 3, 3))


def test_a_norm_from_a_file(user_file):
    norm = nn.make_norm(f"{user_file}:Scale:k=3", [2])
    assert (norm.shape, norm(minidl.ones(1, 2)).tolist()) == ((2,), [[3, 3]])
    assert type(nn.make_norm(f"{user_file}:Scale", 2)) is type(norm)
    user_file.write_text(USER_FILE.replace("k=1", "k=7"))
    assert nn.make_norm(f"{user_file}:Scale", 2).k == 7


def test_mistakes_in_a_file_are_named(user_file):
    with pytest.raises(ValueError, match="named 'Scales'; it defines Scale, not_a_layer"):
        nn.make_norm(f"{user_file}:Scales", (2,))
    with pytest.raises(TypeError, match=r"must be an nn\.Module"):
        nn.make_norm(f"{user_file}:not_a_layer", (2,))
    user_file.write_text("x = 1\ny = x / 0\n")
    with pytest.raises(ValueError, match=r"my norms\.py failed to load at line 2: ZeroDivisionError"):
        nn.make_norm(f"{user_file}:Scale", (2,))


def test_registering():
    for eps in (0.1, 0.2):  # as when a notebook's cell is run again
        nn.register_norm("LN (mine)")(lambda shape, eps=eps: nn.LayerNorm(shape, eps))
    assert nn.norm_names()[-1] == "LN (mine)"
    assert nn.make_norm("LN (mine)", (3,)).eps == 0.2
    for name in ("batch", "", "a:b", "mine.py", nn.LayerNorm):
        with pytest.raises(ValueError, match="name"):
            nn.register_norm(name)
