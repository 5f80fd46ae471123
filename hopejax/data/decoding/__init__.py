"""Decodes and preprocesses images."""
