"""Rules that change no arithmetic, but let XLA do a write in place. Each file is a family."""
