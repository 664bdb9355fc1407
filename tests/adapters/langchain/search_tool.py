"""A tool that another process can import quickly."""

from langchain_core.tools import BaseTool


class Search(BaseTool):
    name: str = "search"
    description: str = "Searches."

    def _run(self, query: str = "") -> str:
        return "found"
