"""A config becomes a run: building, training, resuming, sweeps and `new`."""
