"""The names of the targets and the precisions."""

TARGETS = ("tensorrt", "tensorrt-rtx", "orin-dla", "xavier-dla")
PRECISIONS = ("fp16", "tf32", "int8")
