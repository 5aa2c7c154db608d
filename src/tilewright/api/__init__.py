"""The public functions. Each builds an operation record, and hands it to the active trace or runs it."""
