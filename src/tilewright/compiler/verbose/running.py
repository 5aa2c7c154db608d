"""Writing the log, as a program is made and as it runs."""

import collections
import time
from collections.abc import Sequence

from tilewright.compiler import report
from tilewright.compiler.call.binding import Binding
from tilewright.compiler.call.copying import copier
from tilewright.compiler.call.engines import Arrays, BoundCall, CompiledEngine
from tilewright.compiler.lower import Plan
from tilewright.compiler.tracing.signature import Signature
from tilewright.compiler.verbose.lines import Lines
from tilewright.compiler.verbose.tensors import spelled, widened
from tilewright.core import verbose
from tilewright.core.devices import HOST
from tilewright.core.memory import Data, desc_of
from tilewright.engine.machine import Executable


class Log:
    """Of one program."""

    def __init__(self, signature: Signature, plan: Plan, executable: Executable, engine: CompiledEngine) -> None:
        self.plan, self.executable, self.engine, self.partition = plan, executable, engine, signature.partition
        self.lines = Lines(plan, executable)
        number = engine.machine.device.partition(":")[2]
        self.device = "cpu" if engine.machine.device == HOST else "gpu" + f":{number}" * (number not in ("", "0"))

    def created(self, start: float, loaded: collections.Counter[str]) -> None:
        """`loaded` is the code generator's statistics at the start. A program's operations share its time evenly."""
        seconds, wanted, new = time.time() - start, verbose.options(), self.engine.machine.statistics - loaded
        found = "cache_miss" if new["compiled"] else "persistent_cache_hit" if new["from disk"] else "cache_hit"
        if wanted.shows(verbose.DISPATCH, "primitive", "convolution"):
            for note in dict.fromkeys(self.plan.notes):
                verbose.write("primitive", "create:dispatch", "convolution", self.device, note)
        lines = self.lines.at(None)
        for line in lines:
            self.write(verbose.CREATE, f"create:{found}", line.kind, line.fields, seconds / len(lines), start)
        self.write_partition(verbose.CREATE, f"compile:{found}", seconds, start)
        if wanted.shows(verbose.DEBUG, "primitive", *(line.kind for line in lines)):
            for row in report.explain(self.executable).splitlines():
                verbose.write("common", "debuginfo", row)

    def prepare(self, binding: Binding, threads: int) -> BoundCall:
        return _LoggedCall(self, binding, threads)

    def write(self, flag: str, event: str, kind: str, fields: Sequence[str], seconds: float, start: float) -> None:
        if kind == "matmul":
            kind = verbose.interface.get() or kind
        if verbose.options().shows(flag, kind, *["primitive"] * (kind != "gemm_api")):
            verbose.write("primitive", event, self.device, kind, *fields, seconds=seconds, start=start)

    def write_partition(self, flag: str, event: str, seconds: float, start: float) -> None:
        if self.partition and verbose.options().shows(flag, "graph"):
            verbose.write("graph", event, self.device, self.partition(), seconds=seconds, start=start)


class _LoggedCall(BoundCall):
    """Runs the kernels one at a time. Nothing in `BoundCall` asks whether the log is on."""

    shortcut = None

    def __init__(self, log: Log, binding: Binding, threads: int) -> None:
        super().__init__(log.engine, binding, threads)
        self.log, self.lines = log, log.lines.at(binding.sizes)

    def execute(self, taken: Arrays) -> None:
        self.separate(taken)
        start, seconds = time.time(), self.bound.time_steps(taken)
        now = start
        for line in self.lines:
            own = sum(seconds[number] for number in line.kernels)
            self.log.write(verbose.EXEC, "exec", line.kind, line.fields, own, now)
            now += own
        self.log.write_partition(verbose.EXEC, "exec", sum(seconds), start)

    def copy(self, source: Data, target: Data) -> Data:
        descs, start = [desc_of(data, "copy") for data in (source, target)], time.time()
        seconds = sum(copier(*descs, self.engine.machine, self.threads).time_steps([source, target]))
        src, dst = (widened(desc, 1) for desc in descs)
        tensors, problem = f"{spelled('src', src)} {spelled('dst', dst)}", "x".join(map(str, src.shape))
        fields = "tw_map:edge", "undef", tensors, "", "", problem
        self.log.write(verbose.EXEC, "exec", "reorder", fields, seconds, start)
        return target
