"""The CPU engine: turns a plan into machine code, and runs it."""

from tilewright.core import disk_cache, verbose
from tilewright.core.settings import setting
from tilewright.cpu import host, isa, threads
from tilewright.cpu.attention_launch import AttentionBackwardLaunch, AttentionLaunch
from tilewright.cpu.contract_launch import ContractLaunch
from tilewright.cpu.nest_launch import NestLaunch
from tilewright.cpu.record import Launch
from tilewright.cpu.window_launch import WindowLaunch
from tilewright.kernels.attention import Attention, AttentionBackward
from tilewright.kernels.plan import Contract, Kernel, Window


def launch(kernel: Kernel, record: isa.Isa) -> Launch:
    if isinstance(kernel, Attention):
        return AttentionLaunch(kernel, record)
    if isinstance(kernel, AttentionBackward):
        return AttentionBackwardLaunch(kernel, record)
    if isinstance(kernel, Contract):
        return ContractLaunch(kernel, record)
    record = record.keeping_subnormals()
    return (isinstance(kernel, Window) and WindowLaunch.of(kernel, record)) or NestLaunch(kernel, record)


def _log_head() -> list[str]:
    return [f"cpu,runtime:tilewright,nthr:{threads.get_num_threads()}", f"cpu,isa:{isa.current().name}"]


verbose.facts.append(_log_head)


def describe() -> dict[str, str]:
    caches, records = host.caches(), isa.RECORDS.values()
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
