"""Rules that make a program compute less. Each file is a family, and says when it is safe."""
