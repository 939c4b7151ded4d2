"""The words that every other layer uses: keys, rows, the marker, errors, limits and plans."""
