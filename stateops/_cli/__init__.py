"""The commands and the cell magics."""
