"""The proxy process, which holds the outer end of actors' connections, and what keeps one running."""
