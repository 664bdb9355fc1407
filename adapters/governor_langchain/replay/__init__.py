"""The part of replay that knows LangChain."""
