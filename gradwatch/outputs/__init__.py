"""What a run leaves on disk: TensorBoard events, the alert log and repro bundles."""
