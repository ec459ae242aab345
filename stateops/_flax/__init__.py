"""What the Flax layers and adapters are built from."""
