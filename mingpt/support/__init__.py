"""Files and the terminal: helpers that know nothing about models."""
