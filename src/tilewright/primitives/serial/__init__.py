"""Ops whose steps come in order: sorting, top-k, scans, compaction, searching and suppression."""
