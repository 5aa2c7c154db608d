"""Each library's side of a race, and the ctypes bindings of oneDNN and llama.cpp.

It may import `problems` and `harness`. Call `harness.peers.set_up` before importing any of oneDNN's modules.
"""
