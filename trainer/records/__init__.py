"""From the user's files to examples of one form, with no training library: `check` reads them too."""
