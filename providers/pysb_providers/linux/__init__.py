"""Linux's confinement primitives, by ctypes. Mechanism only: what to allow is given as data."""
