"""Reading a real model as it runs, from outside: the trace, the checks and the explain page."""
