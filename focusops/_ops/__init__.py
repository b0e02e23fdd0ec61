"""The public ops: one module per family, with its fake kernels and gradients."""
