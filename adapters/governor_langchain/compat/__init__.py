"""Every use of a private part of LangChain, LangGraph or a provider's SDK."""
