"""OS providers and the Linux primitives they stand on. Trusted; imports nothing from pysb_kernel.

The host plans the floor and checks a provider. The broker, and its child that becomes the worker,
run the rest.
"""
