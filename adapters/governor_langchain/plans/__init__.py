"""Plans over LangChain tools: writing them with a model, and running them on LangGraph."""
