"""Random problems for oneDNN and tilewright: `python -m tests.differential PRIMITIVE COUNT [FIRST_SEED]`."""
