"""From the user's files to examples of one form. `check` reads these too, so they need no training library."""
