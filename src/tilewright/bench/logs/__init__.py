"""Verbose logs, ours or oneDNN's: reading them, and turning their entries into benchdnn's language."""
