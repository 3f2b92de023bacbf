"""What a factor must obey, or pays for."""
