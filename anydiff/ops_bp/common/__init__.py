"""What families of derivative ops share."""
