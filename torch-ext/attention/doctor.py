"""`python -m attention.doctor` runs `diagnose`, and fails if a check does."""

import sys

from .diagnosis import diagnose

if __name__ == "__main__":
    sys.exit(not diagnose())
