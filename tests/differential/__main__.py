import importlib
import sys

from benchmarks.harness import peers

peers.set_up()  # before NumPy is loaded
sys.exit(importlib.import_module(".run", __package__).main(*sys.argv[1:]))
