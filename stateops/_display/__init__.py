"""Text and HTML for containers and reports, and the drawing of segments."""
