"""A multi-tenant gateway for LangGraph agents."""
