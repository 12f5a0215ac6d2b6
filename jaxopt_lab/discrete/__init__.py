"""Dynamic programming, and branch and bound."""
