import importlib


def test_the_minidl_half_of_the_gpu_benchmark_runs(standin, monkeypatch, request):
    monkeypatch.syspath_prepend(request.config.rootpath / "benchmarks")
    benchmark = importlib.import_module("benchmarks.gpu")
    monkeypatch.setitem(benchmark.INPUT_SHAPES, "mlp", (2, 1, 28, 28))
    monkeypatch.setattr(benchmark, "milliseconds", lambda step, wait, calls=1: [step().item() for _ in range(2)][-1])
    losses = benchmark.time_minidl("mlp", "float16")
    assert losses["captured"] < losses["uncaptured"]  # so the replays train
