"""The model families, and what they share. A module here registers its families with `@family`."""
