"""The pages of `governor ui`. The run page's script and data also make up the offline export."""

from pathlib import Path

STATIC = Path(__file__).with_name("static")
RUN_STYLES = ("base.css", "graph.css", "panel.css")
RUN_SCRIPTS = ("dom.js", "layout.js", "graph.js", "panel.js", "sources.js", "run.js")
"""In load order. They are classic scripts, not modules, so that the export can concatenate them."""
