"""The loop, its guards and tracking."""
