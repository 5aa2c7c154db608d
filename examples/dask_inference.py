"""Batch inference on Dask, with one compiled Program that every worker gets as a pickle.

A pickle holds operations and weights, and no machine code. So each worker compiles it once, for its own processor.
"""

import argparse
import os
from collections.abc import Iterator

import numpy as np
from dask.distributed import Client, LocalCluster

import tilewright as tw

IMAGE, CLASSES = (3, 32, 32), 10


def network(images):
    """Its weights are random. The `program` of a model from `tw.onnx.load` travels the same way."""
    rng, x = np.random.default_rng(0), images
    for channels in 16, 32:
        weights = rng.standard_normal((channels, x.shape[1], 3, 3), np.float32) / 5
        x = tw.pool(tw.conv(x, weights, padding=1, post=["relu"]), "max", 2)
    return tw.inner_product(x, rng.standard_normal((CLASSES, *x.shape[1:]), np.float32) / 50)


def batches(count: int, size: int) -> Iterator[range]:
    return (range(start, min(start + size, count)) for start in range(0, count, size))


def read(numbers: range) -> np.ndarray:
    """Stands for reading these images where the worker is, so that they do not pass through the client."""
    return np.stack([np.random.default_rng(number).standard_normal(IMAGE, np.float32) for number in numbers])


def score(numbers: range, program: tw.Program) -> tuple[np.ndarray, int]:
    return program(read(numbers)), os.getpid()


def infer(client: Client, program: tw.Program, count: int, size: int) -> tuple[np.ndarray, set[int]]:
    """Every image's scores, and the processes that computed them."""
    [shared] = client.scatter([program], broadcast=True, hash=False)
    scores, processes = zip(*client.gather([client.submit(score, each, shared) for each in batches(count, size)]))
    return np.concatenate(scores), set(processes)


def local_cluster(workers: int) -> LocalCluster:
    """On the loopback interface. A worker runs one call at a time, on its share of the cores."""
    threads = {"OMP_NUM_THREADS": str(max(tw.get_num_threads() // workers, 1))}
    # Without these, Dask's status pages would listen on every interface, even with the dashboard off.
    pages = {"dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    return LocalCluster(n_workers=workers, threads_per_worker=1, host="127.0.0.1", env=threads, **pages)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scheduler", metavar="ADDRESS", help="of a running cluster (default: two local processes)")
    parser.add_argument("--images", type=int, default=1000)
    options = parser.parse_args()
    if options.images < 1:
        parser.error("--images must be at least 1")
    program = tw.compile(network, tw.Desc(("batch", *IMAGE), "f32"))
    with Client(options.scheduler or local_cluster(2)) as client:
        scores, processes = infer(client, program, options.images, 64)
    counts = np.bincount(scores.argmax(1), minlength=CLASSES)
    print(f"{len(scores)} images in {len(processes)} processes. In each class: {counts.tolist()}")


if __name__ == "__main__":
    main()
