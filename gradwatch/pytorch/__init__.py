"""The PyTorch backend: records a step, replays it and finds the operator at fault."""
