"""The GPU engine: turns a plan into Triton source, and launches it."""
