"""Resampling, shuffling, joining and summing."""
