"""The frozen trunks over images and text, their cache, and retrieval."""
