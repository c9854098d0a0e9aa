"""Runs models in vLLM's real engine. Only processes that the tests start import these modules."""
