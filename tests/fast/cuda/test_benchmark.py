import json

from benchmarks import gpu


def test_the_minidl_half_of_the_gpu_benchmark_runs(standin, monkeypatch):
    monkeypatch.setitem(gpu.INPUT_SHAPES, "mlp", (2, 1, 28, 28))
    monkeypatch.setattr(gpu, "milliseconds", lambda step, wait, calls=1: [step().item() for _ in range(2)][-1])
    losses = gpu.time_minidl("mlp", "float16")
    assert losses["compiled"] < losses["captured"] < losses["uncaptured"]  # so the replays train


def test_the_notebook_is_valid_python_and_holds_no_output(request):
    notebook = json.loads((request.config.rootpath / "benchmarks" / "gpu_check.ipynb").read_text(encoding="utf-8"))
    cells = [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]
    assert cells and all(compile("".join(cell["source"]), "cell", "exec") and not cell["outputs"] for cell in cells)
