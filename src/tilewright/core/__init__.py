"""Types, layouts, arrays, errors and settings: what every other layer shares."""
