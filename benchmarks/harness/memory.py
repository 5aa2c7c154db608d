"""The memory that this process has used."""

import re
from pathlib import Path


def peak_bytes() -> int:
    return 1024 * int(re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[1])
