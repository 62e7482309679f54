"""OS providers and the Linux primitives they stand on. Imports nothing from pysb_kernel."""
