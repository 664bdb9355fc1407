"""Pickling a Governor. Only an application's own call to `pickle` or `cloudpickle` leads here, never a store."""
