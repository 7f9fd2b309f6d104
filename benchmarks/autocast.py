"""Compare --to-fp16 and --to-bf16 with NVIDIA's AutoCast on five real models.

    python benchmarks/autocast.py results.json --python PYTHON

PYTHON has `nvidia-modelopt[onnx]`. Both tools convert the file as it is, keep its inputs and outputs, and see one feed.
The error is that on other feeds, with each 16-bit tensor really rounded.
"""

from __future__ import annotations
