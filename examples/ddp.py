"""Data-parallel training with PyTorch's DDP, on tilewright's kernels.

    torchrun --nnodes=1 --nproc-per-node=2 --master-addr=127.0.0.1 examples/ddp.py

Each process trains on its share of scikit-learn's 8 x 8 digits, and DDP averages the gradients. For several machines,
give torchrun their number, each one's `--node-rank` and the first one's address.
"""

import argparse

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.parallel import DistributedDataParallel

BATCH = 64  # over all processes
HELD_OUT = 261


def network() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 10),
    )


def digits() -> tuple[torch.Tensor, torch.Tensor]:
    data = load_digits()
    return torch.tensor(data.images, dtype=torch.float32)[:, None] / 16, torch.tensor(data.target)


def train(model: nn.Module, epochs: int, rank: int = 0, processes: int = 1) -> list[float]:
    """This process's mean loss in each epoch."""
    images, labels = (tensor[:-HELD_OUT] for tensor in digits())
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), []
    for epoch in range(epochs):
        batches, total = torch.randperm(len(images), generator=torch.Generator().manual_seed(epoch)).split(BATCH), 0.0
        for batch in batches:
            own = batch[rank::processes]
            loss = nn.functional.cross_entropy(model(images[own]), labels[own])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
        losses.append(total / len(batches))
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--epochs", type=int, default=5)
    epochs = parser.parse_args().epochs

    dist.init_process_group("gloo")
    module, rank, processes = network(), dist.get_rank(), dist.get_world_size()
    model = torch.compile(DistributedDataParallel(module), backend="tilewright")
    losses = torch.tensor(train(model, epochs, rank, processes))
    dist.all_reduce(losses)
    if rank == 0:
        for epoch, loss in enumerate(losses / processes, 1):
            print(f"Epoch {epoch}: loss {loss:.5f}")
        images, labels = (tensor[-HELD_OUT:] for tensor in digits())
        with torch.no_grad():
            guesses = torch.compile(module, backend="tilewright")(images).argmax(1)
        print(f"{(guesses == labels).float().mean():.1%} of the held-out digits are right.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
