"""The public functions. Each builds an op and hands it to `submit`, which adds it to the active trace or runs it as a
cached `Program`. It may import `compiler` and the layers below that, and no front end.
"""
