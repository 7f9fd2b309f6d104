"""Test-wide settings. HYPOTHESIS_PROFILE=long runs the property tests on many fresh examples."""

import os

import pytest
from hypothesis import HealthCheck, Phase, settings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

_COMMON = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck), "print_blob": True}
settings.register_profile(
    "quick", max_examples=40, derandomize=True, phases=[Phase.explicit, Phase.generate], **_COMMON
)
settings.register_profile("long", max_examples=2000, **_COMMON)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.fixture
def quantize(tmp_path):
    """Quantizes a model with ONNX Runtime, in the symmetric Q/DQ form that TensorRT takes, and gives its path."""
    from onnxruntime import quantization

    def quantized(model, feeds, per_channel=True, **choices):
        class Reader(quantization.CalibrationDataReader):
            pending = iter(feeds)

            def get_next(self):
                return next(self.pending, None)

        source, path = tmp_path / "float.onnx", tmp_path / "quantized.onnx"
        source.write_bytes(model.SerializeToString())
        options = {"ActivationSymmetric": True, "QuantizeBias": False}
        quantization.quantize_static(source, path, Reader(), per_channel=per_channel, extra_options=options, **choices)
        return path

    return quantized
