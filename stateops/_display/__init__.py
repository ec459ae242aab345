"""Text and HTML for containers, and the drawing of segments."""
