"""Calling a Program: checking the arrays, solving for run-time sizes, and converting layouts that do not fit.

It imports the rest of `compiler` but `program.py` and `verbose`.
"""
