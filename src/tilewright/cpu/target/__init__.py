"""The processor and the system: instruction sets as data, and which one this machine runs.

It imports nothing else of `cpu`.
"""
