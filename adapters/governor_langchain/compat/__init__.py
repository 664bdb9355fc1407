"""Every use of a private part of LangChain, LangGraph or a provider's SDK. Start here after an upgrade."""

from governor_langchain.versions import check_versions

check_versions()  # Before an import of a missing part could fail with a less helpful error.
