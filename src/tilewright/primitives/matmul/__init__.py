"""Matrix products, and the choice of dot instruction and operand types that convolution and RNNs share with them.

It imports `base/`, `elementwise/` and `movement/`.
"""
