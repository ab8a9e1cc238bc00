"""What every room uses: argument checks, limits, the file envelope and missing extras."""
