"""benchdnn's drivers. Each has its options, a parser for its problems, and the call of the public API that they mean.

They may import the modules of `bench/` that do not run problems.
"""

from tilewright.bench.drivers import brgemm, elementwise, layers, matmul, movement, norms, reductions, rnn, windows
from tilewright.bench.graph.driver import GRAPH

DRIVERS = {
    driver.name: driver
    for driver in (
        *(layers.CONV, layers.DECONV, layers.IP, matmul.MATMUL, brgemm.BRGEMM, windows.POOL, windows.RESAMPLING),
        *(elementwise.ELTWISE, elementwise.PRELU, elementwise.BINARY, elementwise.SUM),
        *(reductions.SOFTMAX, reductions.REDUCTION, windows.LRN, norms.BNORM, norms.GNORM, norms.LNORM),
        *(movement.REORDER, movement.SHUFFLE, movement.CONCAT, movement.ZEROPAD, rnn.RNN, GRAPH),
    )
}
