"""Large data sets and slow rewards."""
