"""Rewrites a traced JAX function to use the CPU operations of `hopejax.ops`."""
