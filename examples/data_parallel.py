"""A loop of your own that runs alone or on several ranks, with the same result.

python examples/data_parallel.py
mpiexec -n 2 python examples/data_parallel.py
"""

import minidl
from minidl import optim
from minidl.layers import functional as F
from minidl.training import build_model
from minidl.training.parallel import DataParallel, shard, world

comm = world()  # None without mpiexec
minidl.manual_seed(0)  # all ranks draw the same batches, and each takes its own part
data = minidl.data.load("sample")
images, labels = minidl.tensor(data.train.images).double() / 255, minidl.tensor(data.train.labels)

model = build_model("mlp", (1, 28, 28), 10, norm="sync").double()
parallel = DataParallel(model, comm)
optimizer = optim.Adam(model.parameters())

for batch in minidl.randperm(len(labels)).split(200):
    mine = shard(batch, comm)
    optimizer.zero_grad()
    parallel.backward(F.cross_entropy(model(images[mine]), labels[mine]), len(mine))
    optimizer.step()

if comm is None or comm.rank == 0:
    with minidl.no_grad():
        print(f"loss on the training images: {F.cross_entropy(model.eval()(images), labels).item():.6f}")
