"""Enforcement: runs, invocations, and the pipeline that every step goes through. Start at `pipeline.py`."""
