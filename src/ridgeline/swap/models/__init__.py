"""Recipes that reach across the layers of transformers models."""
