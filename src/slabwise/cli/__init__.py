"""The command: arguments in, text out, and no arithmetic."""
