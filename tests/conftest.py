import os

from hypothesis import settings

# Spares the tests the C++ compiler's time. One test runs a server without it.
os.environ.setdefault("MLX_DISABLE_COMPILE", "1")
# On a GPU, float32 products would otherwise round too coarsely for the tests' tolerances.
os.environ.setdefault("MLX_ENABLE_TF32", "0")
# The models are tiny and the tests run side by side, so more threads would only wait on each other.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
