"""The ops. Each has its fields, its checks, its gradient rule and its lowering to kernels, and knows no engine.

They import `core/` and `kernels/`. `base/` has what all are made of, and each other folder is one family.
"""
