"""Memory-bound ops that work along the last axis, on one shared skeleton."""
