"""Parquet files whose rows hold whole files, such as clips."""
