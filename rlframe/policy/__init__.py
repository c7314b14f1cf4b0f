"""Saved policies: their files, the `Agent` that `rlframe.load` returns, evaluation, and ONNX export."""
