"""The store for many machines: Redis or Valkey, standalone, behind Sentinel or as a Cluster."""
