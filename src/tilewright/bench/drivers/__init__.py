"""One record per benchdnn driver: its options, how its problems read, and the operation that they stand for."""

from tilewright.bench.drivers import binary, conv, eltwise, ip, matmul, pool, reorder, softmax

DRIVERS = {module.DRIVER.name: module.DRIVER for module in (conv, ip, matmul, pool, eltwise, binary, softmax, reorder)}
