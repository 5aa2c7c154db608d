"""The graph driver, whose problems are JSON files."""
