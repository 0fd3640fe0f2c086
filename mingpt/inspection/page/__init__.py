"""The page of `mingpt explain`: its numbers, its HTML, and the server behind `--live`."""
