"""From a traced function to a Program."""
