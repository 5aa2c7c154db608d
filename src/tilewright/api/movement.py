"""Resampling, shuffling, joining and summing."""

__all__: list[str] = []
