"""Governor's adapter for LangChain and LangGraph. It is private: use it through `governor.Governor`."""
