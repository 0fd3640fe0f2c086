"""A checkpoint file and a run folder."""
