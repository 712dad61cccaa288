"""Where a Loader's next pass starts, how that moves on, and how it is stored and taken up again."""
