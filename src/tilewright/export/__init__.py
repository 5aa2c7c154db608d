"""A program's image as a C library: `writing` makes the folder, and `loading` opens it through the C interface.

`library.c` and `linux.h` are that interface and the host table around the image. They hold no arithmetic.
"""
