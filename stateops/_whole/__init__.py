"""The blocks that judge or rewrite every program that runs inside them."""
