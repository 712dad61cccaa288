"""What speech is packed from: one file for each kind of source."""
