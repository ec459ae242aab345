"""What each version of XLA does by itself, and how to make it do the rest."""
