"""Where boxes and arrows go on the page, as DOT."""
