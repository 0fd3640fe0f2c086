"""mingpt and its peers, timed in turn on this machine. docs/performance.md gives the method."""
