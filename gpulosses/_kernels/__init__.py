"""Mosaic GPU kernels: arrays in, arrays out, with no validation and no autodiff.

Import these modules only while lowering for CUDA. They need a recent jax, and the rest of the
package must not.
"""
