"""Where training engines keep the weights, the gradients that they apply, and the master copies."""
