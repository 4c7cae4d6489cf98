"""A seed decides a run, whatever other threads and trainers do meanwhile."""

import threading
from concurrent.futures import ThreadPoolExecutor

import minidl
from minidl.training import Settings, Trainer
from tests.training.jobs import NET, stripes


def weights(trainer):
    return [p.tolist() for p in trainer.model.parameters()]


def test_runs_that_take_turns_get_their_own_results(tmp_path):
    (tmp_path / "net.py").write_text(NET)

    def make(seed):
        return Trainer(Settings(model=f"{tmp_path}/net.py:Net", batch_size=8, epochs=1, seed=seed), stripes())

    def run(seed, wait=lambda: None):
        wait()
        trainer = make(seed)
        for _ in trainer.steps():
            wait()
        return weights(trainer)

    expected, barrier = [run(0), run(1)], threading.Barrier(2, timeout=60)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run, [0, 1], [barrier.wait] * 2)) == expected
    trainers = [make(0), make(1)]
    list(zip(*(trainer.steps() for trainer in trainers), strict=True))
    assert list(map(weights, trainers)) == expected


def test_a_thread_that_seeds_has_its_own_stream_and_another_follows_the_latest_seed():
    def draws(seed=None, wait=lambda: None):
        if seed is not None:
            minidl.manual_seed(seed)
        wait()
        return minidl.rand(3).tolist()

    expected, barrier = [draws(0), draws(1)], threading.Barrier(2, timeout=60)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(draws, [0, 1], [barrier.wait] * 2)) == expected
    minidl.manual_seed(1)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(draws).result() == expected[1]
