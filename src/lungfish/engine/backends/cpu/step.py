"""Mirrors kernels/step.h."""

from ctypes import POINTER, Structure, c_float, c_int32, c_int64, c_void_p

from lungfish.engine.backends.cpu.native import Heads, Matrix, fields

MAX_EXPERTS = 4096
STREAM, LAYER_INPUTS = -1, -2  # Offsets that stand for what is not in the scratch.
CHOICE_WIDTH = 3  # Of `struct choice`, in floats.


class SequenceRow(Structure):
    _fields_ = (
        ("arrays", c_void_p),
        *fields(c_int64, "past capacity window_start window_capacity"),
        *fields(c_int32, "first length mutual"),
    )


class NativeBatch(Structure):
    _fields_ = (
        ("sequences", POINTER(SequenceRow)),
        *fields(c_void_p, "sequence_of positions stream layer_inputs scratch"),
        *fields(c_int32, "count tokens drafted"),
    )


class Buffer(Structure):
    _fields_ = (("offset", c_int64), *fields(c_int32, "stride first width choices"))


class Op(Structure):
    _fields_ = fields(c_void_p, "run arguments")


class NormWeights(Structure):
    _fields_ = (("weights", c_void_p), ("epsilon", c_float))


class NormOp(Structure):
    _fields_ = (*fields(Buffer, "input output"), ("norm", NormWeights), ("scale", c_float), ("adds", c_int32))


class ProjectOp(Structure):
    _fields_ = (*fields(Buffer, "input output"), ("matrices", POINTER(Matrix)), ("count", c_int32))


class ProjectHeadsOp(Structure):
    _fields_ = (*fields(Buffer, "input gathered output"), ("stack", Matrix), ("heads", c_int32))


class AddOp(Structure):
    _fields_ = fields(Buffer, "input output")


class ActivateOp(Structure):
    _fields_ = (*fields(Buffer, "gate up output"), ("activation", c_int32))


class NativeRotary(Structure):
    _fields_ = (("frequencies", c_void_p), ("gain", c_float), ("pairs", c_int32), ("sections", c_int32 * 2))


class AttentionOp(Structure):
    _fields_ = (
        *fields(Buffer, "queries keys values rotated output"),
        *fields(NormWeights, "query_norm key_norm value_norm"),
        ("rotary", NativeRotary),
        ("heads", Heads),
        *fields(c_int32, "slot gated"),
    )


class LatentAttentionOp(Structure):
    _fields_ = (
        *fields(Buffer, "absorbed queries compressed joined output"),
        ("norm", NormWeights),
        ("rotary", NativeRotary),
        ("heads", Heads),
        ("slot", c_int32),
    )


class RecurrenceOp(Structure):
    _fields_ = (
        *fields(Buffer, "channels gates raw_strengths steps queries keys values decays strengths output"),
        ("norm", NormWeights),
        *fields(c_void_p, "convolution log_rates step_bias convolution_bias skip step_limits"),
        *fields(c_int32, "slot taps key_heads value_heads key_size value_size"),
    )


class Routes(Structure):
    _fields_ = (("choices", Buffer), *fields(c_int32, "experts chosen"))


class RouteOp(Structure):
    _fields_ = (
        ("scores", Buffer),
        ("routes", Routes),
        *fields(c_void_p, "correction gains"),
        ("renormalises", c_int32),
    )


class GatherOp(Structure):
    _fields_ = (*fields(Buffer, "input output"), ("routes", Routes))


class ProjectExpertsOp(Structure):
    _fields_ = (("stacks", ProjectOp), ("routes", Routes))


class CombineOp(Structure):
    _fields_ = (*fields(Buffer, "results shared shared_gate output"), ("routes", Routes), ("adds", c_int32))
