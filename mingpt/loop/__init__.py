"""What the training loop keeps track of beside the step: rates, metrics, NaNs and stopping."""
