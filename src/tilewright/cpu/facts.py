"""What `tilewright info` and the head of the verbose log say of the CPU."""

from tilewright.core.settings import setting
from tilewright.cpu.runtime import threads
from tilewright.cpu.target import host, isa
from tilewright.engine import disk_cache


def log_head() -> list[str]:
    return [f"cpu,runtime:tilewright,nthr:{threads.get_num_threads()}", f"cpu,isa:{isa.current().name}"]


def describe() -> dict[str, str]:
    caches, records = host.caches(), isa.ISAS.values()
    ceiling = setting("MAX_CPU_ISA")
    remark = " (not known here, so passed over)" * (ceiling.lower() not in isa.ceilings())
    return {
        "Processor": host.processor(),
        "Features": " ".join(dict.fromkeys(f for r in records for f in r.features if f in host.features())),
        "Available": ", ".join(r.name + " (if named)" * bool(r.tile_dots) for r in records if isa.runs_here(r)),
        "MAX_CPU_ISA": ceiling + remark if ceiling else "not set",
        "Instruction set": isa.current().name,
        "Threads": str(threads.get_num_threads()),
        "Caches": ", ".join(f"{level.upper()} {size >> 10} KiB" for level, size in caches._asdict().items()),
        "Kernel cache": str(disk_cache.folder()),
    }
