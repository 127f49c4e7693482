"""The three heads for a Hopper GPU, where the kernel of the first product runs the softmax too.

Like any kernel, import these only while lowering.
"""
