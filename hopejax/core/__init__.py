"""Library internals: penalties, orthonormality, masks, kernel axes and diagnostics."""
