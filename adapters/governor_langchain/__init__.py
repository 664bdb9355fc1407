"""Governor's adapter for LangChain and LangGraph. The core reaches it through `adapter.py`."""
