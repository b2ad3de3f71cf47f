"""What leaves a run: TensorBoard events, the alert log, the summary, repro bundles and notifications."""
