"""Governed proxies of graphs, nodes, models, tools and Runnables."""
