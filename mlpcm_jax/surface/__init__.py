"""A learned surface: a local network that turns a cloud into a signed distance, trained on procedural solids."""
