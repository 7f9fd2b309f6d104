- id: trt-rewriter-check
  name: trt-rewriter check
  description: List the rewrites that would speed up an ONNX model under TensorRT, and its predicted DLA fallbacks.
  entry: trt-rewriter check
  language: python
  files: '(?i)\.onnx$'
  require_serial: true
- id: trt-rewriter-fix
  name: trt-rewriter fix
  description: Rewrite ONNX models in place, once the result is verified to be equivalent.
  entry: trt-rewriter check --fix
  language: python
  files: '(?i)\.onnx$'
  require_serial: true
