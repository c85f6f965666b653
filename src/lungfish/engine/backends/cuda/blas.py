"""cuBLAS's bfloat16 product, on Lungfish's own stream. MLX's would synchronise two streams at each use."""

from collections.abc import Sequence
from ctypes import byref, c_char, c_float, c_int, c_int64, c_size_t, c_uint32, c_uint64, c_void_p, sizeof
from functools import cache
from typing import Any

from lungfish.engine.backends.cuda.compiler import nvidia_library
from lungfish.engine.backends.cuda.launches import Product

WORKSPACE_BYTES = 32 * 2**20  # As NVIDIA advises for Hopper.

# From cublasLt.h and the headers that it includes.
_FLOAT32, _BFLOAT16, _COMPUTE_FLOAT32, _TRANSPOSED = 0, 14, 68, 1
_TRANSPOSE_A, _EPILOGUE, _BIAS_POINTER, _ADD_BIAS = 3, 7, 8, 4
_MAX_WORKSPACE, _ALIGNMENTS = 1, (5, 6, 7, 8)
_HEURISTIC_BYTES = 96  # It starts with the algorithm.


class Blas:
    def __init__(self, stream: c_void_p) -> None:
        self._library = nvidia_library("cublasLt")
        self._stream = stream
        self._handle = self._make("Create")
        self._preference = self._make("MatmulPreferenceCreate")
        self._set("MatmulPreference", self._preference, _MAX_WORKSPACE, c_uint64(WORKSPACE_BYTES))
        for attribute in _ALIGNMENTS:
            self._set("MatmulPreference", self._preference, attribute, c_uint32(16))
        self._plan = cache(self._new_plan)  # A model has few shapes, and chunks come in few sizes.

    def multiply(self, product: Product, addresses: Sequence[int]) -> None:
        weights, x, bias, workspace, out = map(c_void_p, addresses)
        sizes = product.tokens, product.rows, product.depth, product.stride
        description, (a, b, c), algorithm = self._plan(*sizes, bool(bias))
        if bias:
            self._set("MatmulDesc", description, _BIAS_POINTER, bias)
        operands = byref(c_float(1)), weights, a, x, b, byref(c_float(product.adds)), out, c, out, c
        how = algorithm, workspace, c_size_t(WORKSPACE_BYTES), self._stream
        self._call("Matmul", self._handle, description, *operands, *how)

    def _new_plan(
        self, tokens: int, rows: int, depth: int, stride: int, biased: bool
    ) -> tuple[c_void_p, list[c_void_p], Any]:
        """cuBLAS reads by columns, so to it every matrix here is transposed."""
        description = self._make("MatmulDescCreate", _COMPUTE_FLOAT32, _FLOAT32)
        self._set("MatmulDesc", description, _TRANSPOSE_A, c_int(_TRANSPOSED))
        if biased:
            self._set("MatmulDesc", description, _EPILOGUE, c_uint32(_ADD_BIAS))
        layouts = [
            self._make("MatrixLayoutCreate", _BFLOAT16, c_uint64(height), c_uint64(width), c_int64(step))
            for height, width, step in ((depth, rows, depth), (depth, tokens, depth), (rows, tokens, stride))
        ]
        algorithm, found = (c_char * _HEURISTIC_BYTES)(), c_int()
        query = self._handle, description, *layouts, layouts[-1], self._preference
        self._call("MatmulAlgoGetHeuristic", *query, 1, algorithm, byref(found))
        if not found.value:
            raise RuntimeError(f"cuBLAS has no product of {tokens} by {depth} by {rows}")
        return description, layouts, algorithm

    def _set(self, kind: str, handle: c_void_p, attribute: int, value: Any) -> None:
        self._call(f"{kind}SetAttribute", handle, attribute, byref(value), c_size_t(sizeof(value)))

    def _make(self, name: str, *arguments: Any) -> c_void_p:
        handle = c_void_p()
        self._call(name, byref(handle), *arguments)
        return handle

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, f"cublasLt{name}")(*arguments):
            # `is_out_of_memory` looks for this name.
            cause = "ALLOC_FAILED" if status == 3 else f"status {status}"
            raise RuntimeError(f"cublasLt{name} failed: {cause}")
