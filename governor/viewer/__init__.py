"""The pages of `governor ui`. The run page's script and data also make up the offline export."""

from pathlib import Path

STATIC = Path(__file__).with_name("static")
RUN_STYLES = ("base.css", "graph.css", "panel.css", "views.css")
RUN_SCRIPTS = (
    "dom.js",
    "address.js",
    "layout.js",
    "graph.js",
    "timeline.js",
    "paged.js",
    "conversation.js",
    "comparison.js",
    "panel.js",
    "sources.js",
    "run.js",
)
"""In load order. They are classic scripts, not modules, so that the export can concatenate them."""
