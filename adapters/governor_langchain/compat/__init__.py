"""Every use of a private part of LangChain, LangGraph or a provider's SDK. Start here after an upgrade."""

from governor_langchain.versions import check_versions

check_versions()  # The adapter is imported by the first `wrap`, so that is what raises.
