"""CUDA's ops. Each adds its launches to a step."""

from collections.abc import Sequence
from dataclasses import dataclass

from lungfish.engine.architecture.layers import Attention, Dense, Experts, GatedDelta, Linear, Norm
from lungfish.engine.backends.cuda import attention, delta, experts, projection
from lungfish.engine.backends.cuda.launches import Activations, Step


@dataclass(frozen=True)
class CudaOps:
    step: Step

    def norm(self, x: Activations, norm: Norm) -> Activations:
        return projection.norm(self.step, x, norm)

    def project(self, x: Activations, linears: Sequence[Linear]) -> Activations:
        return projection.project(self.step, x, linears)

    def swiglu(self, x: Activations, mlp: Dense) -> Activations:
        return projection.swiglu(self.step, x, mlp)

    def attend(self, projected: Activations, mixer: Attention, layer: int) -> Activations:
        return attention.attend(self.step, projected, mixer, layer)

    def gated_delta(self, projected: Activations, mixer: GatedDelta, layer: int) -> Activations:
        return delta.gated_delta(self.step, projected, mixer, layer)

    def add_projection(self, stream: Activations, x: Activations, linear: Linear) -> Activations:
        projection.project(self.step, x, [linear], onto=stream)
        self.step.arena.release()
        return stream

    def add_experts(
        self, stream: Activations, x: Activations, layer: Experts, scores: Activations, shared: Activations | None
    ) -> Activations:
        experts.add_experts(self.step, x, layer, scores, shared)
        self.step.arena.release()
        return stream
