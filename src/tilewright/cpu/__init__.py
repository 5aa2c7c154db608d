"""The CPU engine: turns a plan into machine code, and runs it."""
