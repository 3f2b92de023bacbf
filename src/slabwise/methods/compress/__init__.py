"""Compression: Algorithm 4, and the Tucker model that is built on it."""
