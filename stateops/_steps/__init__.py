"""Compiled steps that own their state."""
