"""From a traced graph to the plan that an engine runs: the passes in `graph/`, lowering, and those in `kernel/`.

No pass changes an op that it was given, since pickles and the reference engine use those. None imports an engine.
"""

from tilewright.compiler.lower import Plan, lower
from tilewright.compiler.passes.graph.attention import recognise_attention
from tilewright.compiler.passes.graph.attention.heads import share_heads
from tilewright.compiler.passes.graph.batch_norm import fold_batch_norms
from tilewright.compiler.passes.graph.clamps import drop_idle_clamps
from tilewright.compiler.passes.graph.control import in_line
from tilewright.compiler.passes.graph.gelu import recognise_gelu
from tilewright.compiler.passes.graph.indexed_views import copy_indexed_views
from tilewright.compiler.passes.graph.layouts import arrange_results, choose_layouts
from tilewright.compiler.passes.graph.padding import absorb_padding
from tilewright.compiler.passes.graph.post_ops import make_post_ops
from tilewright.compiler.passes.graph.quantized import keep_quantized
from tilewright.compiler.passes.graph.renaming import rename_updates
from tilewright.compiler.passes.graph.spectra import fuse_spectra
from tilewright.compiler.passes.graph.stretches import settle_stretches
from tilewright.compiler.passes.graph.write_backs import write_in_place
from tilewright.compiler.passes.kernel.bands import band_chains
from tilewright.compiler.passes.kernel.common import share_common
from tilewright.compiler.passes.kernel.dead_stores import drop_dead_stores
from tilewright.compiler.passes.kernel.epilogue import fuse_epilogues
from tilewright.compiler.passes.kernel.flow import improved
from tilewright.compiler.passes.kernel.folding import mark_constants
from tilewright.compiler.passes.kernel.inline import inline, inline_generators, inline_into_passes
from tilewright.compiler.passes.kernel.matvec import reduce_matvecs
from tilewright.compiler.passes.kernel.pack import pack_operands
from tilewright.compiler.passes.kernel.reuse import reuse_buffers
from tilewright.compiler.passes.kernel.rotations import merge_rotations
from tilewright.compiler.passes.kernel.rows import fuse_rows
from tilewright.compiler.passes.kernel.unroll import unroll_short_axes
from tilewright.kernels.plan import TargetInfo
from tilewright.primitives.base.graph import Graph
from tilewright.primitives.control.blocks import Control

GRAPH_PASSES = [  # nodes that one leaves unread are never lowered
    settle_stretches,
    drop_idle_clamps,
    write_in_place,
    rename_updates,
    share_heads,
    recognise_attention,
    recognise_gelu,
    absorb_padding,
    fuse_spectra,
    keep_quantized,
    fold_batch_norms,
    make_post_ops,
    choose_layouts,
    arrange_results,
]
KERNEL_PASSES = [
    merge_rotations,
    share_common,
    reduce_matvecs,
    unroll_short_axes,
    inline_generators,
    inline,
    fuse_epilogues,
    fuse_rows,
    inline_into_passes,
    band_chains,
    drop_dead_stores,
    reuse_buffers,
]


def planned(graph: Graph, target_info: TargetInfo) -> Plan:
    # A call of one op, which its primitive has fused already.
    is_direct = len(graph.nodes) <= 1 and not any(isinstance(node.operation, Control) for node in graph.nodes)
    plan = lower(copy_indexed_views(in_line(graph, () if is_direct else GRAPH_PASSES)), target_info)
    if is_direct and len(plan.kernels) <= 1:
        return plan
    mark_constants(plan, plan.kernels)
    return improved(plan, [band_chains]) if is_direct else pack_operands(improved(plan, KERNEL_PASSES))
