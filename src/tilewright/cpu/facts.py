"""What `tilewright info` and the head of the verbose log say of the CPU."""

from tilewright.core.settings import setting
from tilewright.cpu.codegen import jit
from tilewright.cpu.runtime import threads
from tilewright.cpu.target import host
from tilewright.cpu.target.isa import ISAS, ceilings, current, runs_here
from tilewright.engine import disk_cache


def log_head() -> list[str]:
    return [f"cpu,runtime:tilewright,nthr:{threads.get_num_threads()}", f"cpu,isa:{current().name}"]


def describe() -> dict[str, str]:
    caches, isas = host.caches(), ISAS.values()
    ceiling = setting("MAX_CPU_ISA")
    remark = " (not known here, so passed over)" * (ceiling.lower() not in ceilings())
    return {
        "Processor": jit.processor(),
        "Features": " ".join(dict.fromkeys(f for isa in isas for f in isa.features if f in host.features())),
        "Available": ", ".join(isa.name + " (if named)" * bool(isa.tile_dots) for isa in isas if runs_here(isa)),
        "MAX_CPU_ISA": ceiling + remark if ceiling else "not set",
        "Instruction set": current().name,
        "Threads": str(threads.get_num_threads()),
        "Caches": ", ".join(f"{level.upper()} {size >> 10} KiB" for level, size in caches._asdict().items()),
        "Kernel cache": str(disk_cache.folder()),
    }
