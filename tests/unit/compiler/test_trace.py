"""What a trace knows of its own nodes."""

from tests.support import f32
from tilewright.compiler.autodiff.versions import remove_writes
from tilewright.compiler.tracing.trace import Trace
from tilewright.compiler.tracing.traced import Traced
from tilewright.primitives.movement.views import Aliases


def test_the_bases_of_views_follow_a_change_to_the_last_nodes():
    def check():
        values, aliases = [node.result for node in trace.graph.nodes], Aliases(trace.graph.nodes)
        assert [*map(trace.base, values)] == [*map(aliases.base, values)]

    trace = Trace()
    with trace.running():
        x = Traced(trace, trace.declare(f32(4, 4), is_weak=False)).T
        y = x[1:] * 2
        check()
        y.T[0] = 1
        y.T[...] = 3
    check()
    remove_writes(trace, 1)
    assert not any(node.in_place for node in trace.graph.nodes)
    check()
