"""What all Mosaic GPU kernels share. It knows no loss.

A kernel takes arrays and returns arrays, with no validation and no autodiff. Import kernels and the
modules here only while lowering for CUDA: they need a recent jax, and the rest of the package must
not. The constants below are safe to import anywhere. They describe an H100 or H200, and `dispatch`
checks that another card has the shared memory that a kernel asks for.
"""

WARPGROUP = 128  # Its number of threads. Each block of a kernel is one warpgroup.
NUM_SMS = 132  # Only speed depends on it.
SMEM_BYTES = 220 * 2**10  # What one block can use for its buffers.
MAX_CLUSTER_SIZE = 8  # Blocks.
# What `products` needs of its left factor's rows, and of the other two sides.
ROW_MULTIPLE, SIDE_MULTIPLE = 8, 64
