"""Writers of packed datasets. The package is not called `pack`, since importing it would hide `td.pack`."""
