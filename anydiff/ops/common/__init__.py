"""What families of ops share."""
