"""Benchmarks and chores. Run them from the repository's root: python -m scripts.NAME"""
