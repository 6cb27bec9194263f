"""A Horovod script with its import changed: a classifier of scikit-learn's digits.

gradwire launch -n 2 -- python examples/horovod_digits.py
"""

import torch
from sklearn.datasets import load_digits
from torch import nn

import gradwire.torch as hvd

EPOCHS, BATCH_SIZE, TEST_SIZE = 10, 32, 300


def main() -> None:
    hvd.init()
    torch.manual_seed(hvd.rank())

    digits = load_digits()
    images, labels = torch.tensor(digits.data, dtype=torch.float32) / 16, torch.tensor(digits.target)
    train = torch.utils.data.TensorDataset(images[TEST_SIZE:], labels[TEST_SIZE:])
    sampler = torch.utils.data.DistributedSampler[int](train, num_replicas=hvd.size(), rank=hvd.rank())
    loader = torch.utils.data.DataLoader(train, BATCH_SIZE, sampler=sampler)

    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = hvd.DistributedOptimizer(torch.optim.Adam(model.parameters(), lr=0.01), model.named_parameters())
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)

    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        for inputs, targets in loader:
            optimizer.zero_grad()
            torch.autograd.backward(nn.functional.cross_entropy(model(inputs), targets))
            optimizer.step()

    share = slice(hvd.rank(), TEST_SIZE, hvd.size())
    with torch.no_grad():
        correct = hvd.allreduce((model(images[share]).argmax(1) == labels[share]).sum(), op=hvd.Sum)
    if hvd.rank() == 0:
        print(f"test accuracy: {int(correct) / TEST_SIZE:.3f}")


if __name__ == "__main__":
    main()
