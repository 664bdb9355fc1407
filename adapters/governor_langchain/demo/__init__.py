"""The agents that `governor demo` runs."""
