"""The CPU engine: turns a plan into machine code, and runs it."""

from tilewright.cpu import disk_cache, host, isa, threads
from tilewright.cpu.contract_launch import ContractLaunch
from tilewright.cpu.nest_launch import NestLaunch
from tilewright.cpu.record import Launch
from tilewright.kernels.plan import Contract, Kernel


def launch(kernel: Kernel, record: isa.Isa) -> Launch:
    return ContractLaunch(kernel, record) if isinstance(kernel, Contract) else NestLaunch(kernel, record)


def describe() -> dict[str, str]:
    caches = host.caches()
    return {
        "Processor": host.processor(),
        "Features": " ".join(
            dict.fromkeys(f for r in isa.RECORDS.values() for f in r.features if f in host.features())
        ),
        "Instruction set": isa.current().name,
        "Available": ", ".join(name for name, record in isa.RECORDS.items() if isa.runs_here(record)),
        "Threads": str(threads.get_num_threads()),
        "Caches": ", ".join(f"{level.upper()} {size >> 10} KiB" for level, size in caches._asdict().items()),
        "Kernel cache": str(disk_cache.folder()),
    }
