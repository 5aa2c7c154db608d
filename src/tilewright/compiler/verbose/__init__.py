"""Programs in the words of oneDNN's verbose log.

It may import all of the compiler but `program`, which imports it only once the log is on.
"""
