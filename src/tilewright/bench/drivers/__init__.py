"""One record per benchdnn driver: its options, how its problems read, and the operation that they stand for."""

from tilewright.bench.drivers import (
    binary,
    brgemm,
    concat,
    conv,
    eltwise,
    ip,
    lrn,
    matmul,
    norms,
    pool,
    prelu,
    reduction,
    reorder,
    resampling,
    rnn,
    shuffle,
    softmax,
    sum,
    zeropad,
)
from tilewright.bench.graph import driver as graph

DRIVERS = {
    driver.name: driver
    for driver in (
        *(conv.DRIVER, conv.DECONV_DRIVER, ip.DRIVER, matmul.DRIVER, brgemm.DRIVER),
        *(pool.DRIVER, resampling.DRIVER, eltwise.DRIVER, prelu.DRIVER, binary.DRIVER, sum.DRIVER),
        *(softmax.DRIVER, reduction.DRIVER, lrn.DRIVER, norms.BATCH_DRIVER, norms.GROUP_DRIVER, norms.LAYER_DRIVER),
        *(reorder.DRIVER, shuffle.DRIVER, concat.DRIVER, zeropad.DRIVER, rnn.DRIVER, graph.DRIVER),
    )
}
