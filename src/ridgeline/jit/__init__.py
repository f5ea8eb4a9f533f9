"""From a declaration and its sources to a callable: generate, compile, cache, load."""
